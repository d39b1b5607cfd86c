"""Renders conversations with a model's chat template, and reads and writes replies in that model's format.

Start with `template` (messages to token ids) and `format` (what is detected about a model family). `reading`
parses a sampled reply, `writing` encodes a demonstrated one, and `history` builds the context of later turns.
"""
