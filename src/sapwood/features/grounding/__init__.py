"""The reward for staying with the evidence."""
