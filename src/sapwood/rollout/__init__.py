"""Plays episodes: it draws tasks, lets an agent call the model, and collects scored groups."""
