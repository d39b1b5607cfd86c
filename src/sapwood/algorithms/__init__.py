"""One file for each algorithm, with its settings, its advantages and its loss. `base` has the interface."""

PROVIDES = {
    "algorithm": {
        "grpo": "grpo:Grpo",
        "dapo": "dapo:Dapo",
        "dr_grpo": "dr_grpo:DrGrpo",
        "gspo": "gspo:Gspo",
        "cispo": "cispo:Cispo",
        "maxrl": "maxrl:MaxRl",
        "ppo": "ppo:Ppo",
        "distill": "distill:Distill",
        "sft": "sft:Sft",
        "dpo": "dpo:Dpo",
    }
}
