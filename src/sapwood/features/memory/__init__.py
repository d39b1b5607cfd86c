"""A policy that sees one interaction at a time and keeps the rest in memory slots, and a task to train it."""

PROVIDES = {
    "policy": {"memory": "spec:MemorySpec"},
    "section": {"memory": "config:MemoryConfig"},
    "env": {"recall": "recall_env:RecallEnv"},
    "reward": {"recall": "recall_reward:Recall"},
    "public": {"MemoryChat": "chat:MemoryChat"},
}
