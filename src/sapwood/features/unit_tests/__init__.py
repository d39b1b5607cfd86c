"""Runs the code of a reply, or of an agent's workspace, in the sandbox against tests that it cannot see."""

PROVIDES = {
    "env": {"workspace": "workspace.env:WorkspaceEnv"},
    "reward": {"unit_tests": "reward:UnitTests", "workspace": "workspace.reward:WorkspaceReward"},
}
