"""How a recipe's `policy` becomes a model, a sampler and a learner. `base.PolicySpec` is the interface."""

PROVIDES = {"policy": {"causal": "causal:CausalSpec"}}
