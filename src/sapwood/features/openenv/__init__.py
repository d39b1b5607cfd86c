"""OpenEnv: training against a served environment, and `sapwood serve`."""
