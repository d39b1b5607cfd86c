"""Scores episodes. `base.Reward` is what a reward is, and `scorer.Scorer` adds a recipe's rewards up."""

PROVIDES = {
    "reward": {
        "math": "math.reward:Math",
        "exact": "qa:Exact",
        "f1": "qa:F1",
        "format": "shape:Format",
        "length": "shape:Length",
        "tool_calls": "tool_calls.reward:ToolCalls",
        "tool_syntax": "tool_syntax:ToolSyntax",
        "judge": "judge.reward:Judge",
    }
}
