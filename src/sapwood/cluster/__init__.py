"""Runs the learners and the samplers as Ray actors, for a recipe with `[cluster]`."""
