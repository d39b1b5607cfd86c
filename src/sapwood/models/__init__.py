"""The language model as a policy: how it is loaded, how it scores tokens, and how it is exported."""
