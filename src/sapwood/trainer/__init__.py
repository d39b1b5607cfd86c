"""Runs a recipe from start to end, and holds the commands check, eval, export, score and verify."""
