"""Implements `sapwood serve`, which makes an environment available to OpenEnv clients."""
