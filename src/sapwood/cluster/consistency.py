"""What must be the same on a worker as on the launcher, because it does not travel."""

import importlib.util
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import sapwood
from sapwood.errors import BadInput
from sapwood.runs.hashes import hash_file, hash_model, hash_value

LIBRARIES = (
    "sapwood",
    "ray",
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "safetensors",
    "numpy",
    "pydantic",
    "jinja2",
    "math-verify",
)
_ABSENT = "absent"
_DIGITS = 12


def software(modules: Iterable[str]) -> dict[str, str]:
    """`modules` are the installed ones from which the recipe takes a reward, a tool or its environment."""
    root = Path(sapwood.__file__).parent
    own = {path.relative_to(root).as_posix(): hash_file(path) for path in root.rglob("*.py")}
    return {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{library: _version(library) for library in LIBRARIES},
        "Sapwood's code": hash_value(own)[:_DIGITS],
        **{f"the code of {module}": _hash_module(module) for module in modules},
    }


def _version(library: str) -> str:
    try:
        return metadata.version(library).partition("+")[0]  # a launcher may have torch's build for CPUs
    except metadata.PackageNotFoundError:
        return _ABSENT


def _hash_module(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    return hash_file(Path(spec.origin))[:_DIGITS] if spec and spec.has_location and spec.origin else _ABSENT


def model_hashes(names: Mapping[str, str], weights: bool) -> dict[str, str]:
    """By recipe key. A node's cache may hold another revision under the same name."""
    from sapwood.utils.pretrained import locate

    if not weights:
        return {}
    return {f"`{key}`": hash_model(locate(name, key, weights))[:_DIGITS] for key, name in names.items()}


def require_same(worker: str, theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    if differing := [key for key in theirs if theirs[key] != ours.get(key)]:
        raise BadInput(
            f"cluster: {worker} is refused, since it differs from the launcher:\n"
            + "".join(f"  {key}: {theirs[key]} there, {ours.get(key, _ABSENT)} here\n" for key in differing)
            + "Give every node the same installation and the same model files."
        )
