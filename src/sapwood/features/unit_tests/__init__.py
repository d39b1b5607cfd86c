"""Scores code by tests that it never sees."""
