"""Samplers, which turn prompts into completions: the built-in one, and clients of vLLM and SGLang."""
