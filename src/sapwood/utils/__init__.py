"""Small helpers that know nothing about training: threads, devices, seeds, text and user code."""
