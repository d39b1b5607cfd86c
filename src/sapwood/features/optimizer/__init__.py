"""An environment in which the agent is the optimizer of a small inner model."""
