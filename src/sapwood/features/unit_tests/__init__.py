"""A reward that runs the model's code in the sandbox, against tests that the code cannot see."""

PROVIDES = {"reward": {"unit_tests": "reward:UnitTests"}}
