"""The search environment: an agent that searches, reads and answers."""
