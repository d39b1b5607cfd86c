"""The recipe: its settings, how it is read and recorded, and how a stage overrides it."""
