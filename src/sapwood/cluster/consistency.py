"""Checks that a worker has the launcher's libraries and model files, since these are not sent to it."""

import importlib.util
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import sapwood
from sapwood.errors import BadInput
from sapwood.runs.hashes import hash_file, hash_model, hash_value

CHECKED_LIBRARIES = (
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
_HASH_DIGITS = 12


def software_versions(modules: Iterable[str]) -> dict[str, str]:
    """Returns a version or a hash for Python, each checked library, Sapwood's source and each of `modules`.

    `modules` are the installed modules from which the recipe takes code, such as a reward or a tool.
    """
    root = Path(sapwood.__file__).parent
    file_hashes = {path.relative_to(root).as_posix(): hash_file(path) for path in root.rglob("*.py")}
    return {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{library: _version(library) for library in CHECKED_LIBRARIES},
        "Sapwood's code": hash_value(file_hashes)[:_HASH_DIGITS],
        **{f"the code of {module}": _hash_module(module) for module in modules},
    }


def _version(library: str) -> str:
    try:
        # A suffix such as "+cpu" is dropped, because the launcher may have torch's build for CPUs.
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return _ABSENT


def _hash_module(name: str) -> str:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return _ABSENT
    if spec is None or not spec.has_location or not spec.origin:
        return _ABSENT
    return hash_file(Path(spec.origin))[:_HASH_DIGITS]


def model_hashes(names: Mapping[str, str]) -> dict[str, str]:
    """Returns a hash of each model's files on this node, by the key of the recipe that names the model.

    The name alone is not enough, because a node's cache may hold another revision under it.
    """
    from sapwood.utils.pretrained import model_folder

    return {
        f"`{key}`": hash_model(model_folder(name, key, weights=True))[:_HASH_DIGITS]
        for key, name in names.items()
    }


def require_same(worker: str, on_worker: Mapping[str, str], on_launcher: Mapping[str, str]) -> None:
    """Raises BadInput, with a line for each version or hash of the worker that is not the launcher's."""
    differences = [
        f"  {key}: {value} there, {on_launcher.get(key, _ABSENT)} here\n"
        for key, value in on_worker.items()
        if value != on_launcher.get(key)
    ]
    if differences:
        raise BadInput(
            f"cluster: {worker} is refused, since it differs from the launcher:\n"
            + "".join(differences)
            + "Give every node the same installation and the same model files."
        )
