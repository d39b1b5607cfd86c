"""The run folder and what is written to it: metrics, episodes, checkpoints and the ledger."""
