"""Samples from an inference server, and sends it the new weights after each update."""
