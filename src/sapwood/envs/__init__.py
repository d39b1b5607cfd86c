"""Environments and tools. `base.Env` is what a user implements."""
