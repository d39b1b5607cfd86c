"""A coding agent's environment: a folder to edit, and hidden tests that run on a clean copy of it."""
