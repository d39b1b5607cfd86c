"""Finds the functions and classes that a recipe names as `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import pkgutil
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from sapwood.errors import BadInput
from sapwood.settings import nearest

_REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")
_added_folders: set[str] = set()  # Those that `load_file` has put on `sys.path`.


def split_reference(text: str) -> tuple[str, str] | None:
    """Splits `file.py:name` or `module:name` at its colon. Returns None for any other text."""
    match = _REFERENCE.fullmatch(text)
    return (match["where"], match["name"]) if match else None


def load_object(reference: str) -> Any:
    """Imports and returns the object that `file.py:name` or `module:name` refers to, or raises BadInput."""
    parts = split_reference(reference)
    if parts is None:
        raise BadInput(f"`{reference}` is not of the form file.py:name or module:name")
    where, name = parts
    try:
        module = load_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except BadInput:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename.endswith(where)]
        place = f"{where} line {lines[-1]}" if lines else where
        raise BadInput(f"{place}: cannot be imported: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise BadInput(f"{where} has no `{name}`; {nearest(name, public)}")
    return getattr(module, name)


def load_file(path: Path) -> ModuleType:
    """Imports a Python file as a module. The file runs once for each version of its content."""
    if not path.is_file():
        raise BadInput(f"{path}: no such file")
    path = path.resolve()
    source = path.read_bytes()
    # The name includes a hash of the content, so that a file edited between two runs is read again.
    stem = re.sub(r"\W", "_", path.stem)
    name = f"sapwood_user_{stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    _make_importable(str(path.parent))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: str) -> None:
    """Lets a file import its neighbours, even if an earlier recipe's folder has modules of the same names.

    Installed packages still come first.
    """
    added = [entry for entry in sys.path if entry in _added_folders]
    if folder in sys.path and folder not in added[1:]:  # No other recipe's folder comes before it.
        return
    others = [entry for entry in added if entry != folder]
    _added_folders.add(folder)
    sys.path[:] = [*(entry for entry in sys.path if entry not in _added_folders), folder, *others]
    for neighbour in pkgutil.iter_modules([folder]):
        if _imported_from(neighbour.name) in others:
            for name in [name for name in sys.modules if name.partition(".")[0] == neighbour.name]:
                del sys.modules[name]


def _imported_from(name: str) -> str | None:
    """Returns the folder on `sys.path` in which an imported top-level module or package was found."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or not spec.has_location:
        return None
    is_package = spec.submodule_search_locations is not None
    return str(Path(spec.origin).parents[1 if is_package else 0])
