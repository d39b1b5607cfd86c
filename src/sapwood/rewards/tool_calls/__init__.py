"""The reward `tool_calls`, which compares a rollout's tool calls with those that its row expects."""
