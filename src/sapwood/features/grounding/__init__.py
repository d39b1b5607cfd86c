"""A reward for text that states its evidence and claims nothing else."""

PROVIDES = {"reward": {"grounding": "reward:Grounding"}}
