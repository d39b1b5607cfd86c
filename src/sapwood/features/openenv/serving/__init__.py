"""`sapwood serve`: an environment over OpenEnv."""
