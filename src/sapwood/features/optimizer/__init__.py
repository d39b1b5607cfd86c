"""A learned optimizer: an environment in which the agent trains a small model, and a policy to control it."""

PROVIDES = {
    "policy": {"control": "spec:ControlSpec"},
    "env": {"optimizer": "env:OptimizerEnv"},
    "public": {"LearnedOptimizer": "learned_optimizer:LearnedOptimizer"},
}
