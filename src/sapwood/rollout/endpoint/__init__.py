"""Serves the policy on loopback as a hosted model is served, in OpenAI's and Anthropic's protocols.

`server` takes the HTTP requests. `chat_completions`, `responses` and `anthropic_messages` each turn one
protocol into the `calls` that are common to all. `transcript` finds the earlier reply that a call continues.
"""
