"""Carries the user's Python source to the workers, which import it from memory."""

import ast
import importlib.abc
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from sapwood.cluster.consistency import LIBRARIES
from sapwood.errors import BadInput
from sapwood.utils.usercode import load_file, split_reference

MOST_BYTES = 64 << 20

Sources = dict[str, tuple[str, bytes]]  # by module: its path on the launcher, and its source

_PACKAGE = "__init__.py"


def by_module(entry: Any) -> Any:
    """`file.py:name` becomes `module:name`, which a worker finds without the file."""
    reference = split_reference(entry) if isinstance(entry, str) else None
    if reference is None or not reference[0].endswith(".py"):
        return entry
    return f"{load_file(Path(reference[0])).__name__}:{reference[1]}"


def gather() -> Sources:
    """Every loaded module that is not installed, and all that those import, also inside their functions."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    installed = tuple(f"{path}/" for folder in folders for path in (folder, Path(folder).resolve()))
    checked = {library.replace("-", "_") for library in LIBRARIES}
    waiting = [
        (name, vars(module).get("__file__"))
        for name, module in list(sys.modules.items())
        if isinstance(module, type(sys))
    ]
    sources: Sources = {}
    size = 0
    while waiting:
        name, path = waiting.pop()
        if name in sources or name.partition(".")[0] in checked or not isinstance(path, str):
            continue
        if path.startswith(installed) or not path.endswith(".py") or not Path(path).is_file():
            continue
        sources[name] = (path, source := Path(path).read_bytes())
        if (size := size + len(source)) > MOST_BYTES:
            raise BadInput(
                f"cluster: with {path}, your code passes {MOST_BYTES >> 20} MB, the most that is sent to "
                "workers. Install its larger packages on every node instead"
            )
        package = name if path.endswith(_PACKAGE) else name.rpartition(".")[0]
        for imported in _imports(source, package):
            waiting += _locate(imported)
    for script in ("__main__", "__mp_main__"):  # its functions travel inside the recipe
        sources.pop(script, None)
    for name, (path, _) in list(sources.items()):
        _add_parents(sources, name, Path(path))
    return sources


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # it will say so itself, if it is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _locate(dotted: str) -> Iterator[tuple[str, str | None]]:
    """The file of each module on the way to that name. Nothing is imported."""
    name, *parts = dotted.split(".")
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return
    while spec is not None:
        yield name, spec.origin
        if not parts or not spec.submodule_search_locations:
            return
        part = parts.pop(0)
        name, spec = f"{name}.{part}", PathFinder.find_spec(part, list(spec.submodule_search_locations))


def _add_parents(sources: Sources, name: str, path: Path) -> None:
    """A package that is only a folder has no source of its own."""
    folder = path.parent.parent if path.name == _PACKAGE else path.parent
    while name := name.rpartition(".")[0]:
        sources.setdefault(name, (str(folder / _PACKAGE), b""))
        folder = folder.parent


class SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """A module keeps its path on the launcher, so it finds the data beside it wherever that is shared."""

    def __init__(self, sources: Mapping[str, tuple[str, bytes]]) -> None:
        self._paths = {name: path for name, (path, _) in sources.items()}
        self._sources = dict(sources.values())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._paths:
            return None
        return importlib.util.spec_from_file_location(name, self._paths[name], loader=self)

    def get_filename(self, fullname: str) -> str:
        return self._paths[fullname]

    def get_data(self, path: str) -> bytes:
        return self._sources[path] if path in self._sources else Path(path).read_bytes()
