"""`sapwood.train`, the entry point for training from Python."""

import os
from pathlib import Path
from typing import Any

from sapwood.config.reading import read_recipe
from sapwood.trainer.caller_state import caller_state_kept
from sapwood.trainer.summary import Run
from sapwood.trainer.trainer import train_recipe


def train(recipe: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Trains a model, or resumes the run in `out`, and returns the run once it has ended.

    `recipe` is a TOML file or the name of a bundled recipe to start from. Each setting is a key of the
    recipe, and a section is a dict. `data` may be the rows themselves, `rewards` a list of functions and
    built-in names, `tools` a list of functions, `env` a class, and `agent` a function of (task, model).

    Example:
        run = sapwood.train(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            data=[{"prompt": f"What is {n} + {n}?", "answer": str(2 * n)} for n in range(200)],
            rewards=["math"],
            steps=20,
            rollout={"max_tokens": 16},
        )
        print(run.summary["eval"]["change"], run.model_path)
    """
    with caller_state_kept():
        resolved = read_recipe(recipe, **settings)
        if resolved.out is None:
            out = Path("runs", Path(resolved.model or resolved.policy).name).absolute()
            resolved = resolved.model_copy(update={"out": str(out)})
        return train_recipe(resolved)
