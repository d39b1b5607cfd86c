"""Finds a policy, an algorithm, a reward or any other part by the name that a recipe gives it.

The core imports no feature. Instead, the `__init__.py` of each folder of `features/` lists what that folder
offers, in a table called `PROVIDES`:

    PROVIDES = {"reward": {"grounding": "reward:Grounding"}}

That says that the reward `grounding` is the class `Grounding` in the folder's module `reward`. The module is
imported only when a recipe asks for the name. The core's own parts are listed in the same way.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from sapwood.errors import BadInput
from sapwood.settings import nearest
from sapwood.utils.usercode import load_object, split_reference

Category = Literal[
    "algorithm",  # a subclass of `Algorithm`, by `algorithm.name`
    "policy",  # a subclass of `PolicySpec`, by `policy`
    "reward",  # a subclass of `Reward`, by its key in [rewards]
    "env",  # a subclass of `BuiltInEnv`, by `env`
    "section",  # a subclass of `FeatureSection`, by the name of its table in a recipe
    "hook",  # "remote_env", which plays an `env` that is a URL, and "serve", which is `sapwood serve`
    "public",  # a class that users import from `sapwood`
]
T = TypeVar("T")

_CORE_PACKAGES = ("algorithms", "policies", "rewards")


@cache
def _references() -> dict[str, dict[str, str]]:
    """Returns `module:name` for each part, by category and then by name."""
    folders = pkgutil.iter_modules([str(Path(__file__).with_name("features"))])
    references: dict[str, dict[str, str]] = {}
    for package in [*_CORE_PACKAGES, *(f"features.{folder.name}" for folder in folders)]:
        module = importlib.import_module(f"sapwood.{package}")
        for category, parts in module.PROVIDES.items():
            for name, reference in parts.items():
                references.setdefault(category, {})[name] = f"{module.__name__}.{reference}"
    return references


def names(category: Category) -> list[str]:
    return list(_references().get(category, {}))


def load(category: Category, name: str) -> Any:
    """Imports and returns one of Sapwood's own parts."""
    if name not in names(category):
        raise BadInput(f"`{name}` needs a folder of sapwood/features that this installation lacks")
    module, _, attribute = _references()[category][name].partition(":")
    return getattr(importlib.import_module(module), attribute)


def load_subclass(category: Category, name: str, base: type[T]) -> type[T]:
    """Returns Sapwood's own class of that name, or the user's if the name is `file.py:Class`."""
    if name in names(category):
        return load(category, name)
    if not split_reference(name):
        raise BadInput(f"unknown {category} `{name:.60}`; {nearest(name, names(category))}")
    user_class = load_object(name)
    if not (isinstance(user_class, type) and issubclass(user_class, base)):
        raise BadInput(f"`{name}` must be a subclass of {base.__module__}.{base.__name__}")
    return user_class
