"""Reads files, Hub data sets and Python objects into tasks, and splits off the held-out set."""
