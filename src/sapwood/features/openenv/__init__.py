"""OpenEnv in both directions: training against a server's environment, and `sapwood serve`."""

PROVIDES = {"hook": {"remote_env": "remote:RemoteEnvs", "serve": "serving.server:serve"}}
