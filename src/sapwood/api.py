"""Training from Python."""

import os
from pathlib import Path
from typing import Any

from sapwood.config.reading import read_recipe
from sapwood.trainer.summary import Run
from sapwood.trainer.trainer import train_recipe


def train(recipe: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Trains, or resumes the run in `out`. Each setting is a key of the recipe, and a section is a dict.

    `recipe` is a TOML file or a bundled name to start from. `data` may be the tasks themselves, `rewards` a
    list of functions and built-in names, `tools` a list of functions, and `env` a class.
    """
    resolved = read_recipe(recipe, **settings)
    if resolved.out is None:
        out = Path("runs", Path(resolved.model or resolved.policy).name).absolute()
        resolved = resolved.model_copy(update={"out": str(out)})
    return train_recipe(resolved)
