"""Sends the user's Python source to the workers, which import it from memory.

Ray's `runtime_env` does not do this job. It accepts local paths only in `ray.init`, which the user may have
called already, and it imports from a copy of the files, so `__file__` would no longer lead to shared data.
"""

import ast
import importlib.abc
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from sapwood.cluster.consistency import CHECKED_LIBRARIES
from sapwood.errors import BadInput
from sapwood.utils.usercode import load_file, split_reference

MAX_SOURCE_BYTES = 64 << 20

_PACKAGE_FILE = "__init__.py"


@dataclass(frozen=True)
class SourceFile:
    path: str  # Where the file is on the launcher.
    content: bytes


def as_module_reference(setting: Any) -> Any:
    """Turns `file.py:name` into `module:name`, which a worker can import without the file.

    Any other value is returned as it is.
    """
    reference = split_reference(setting) if isinstance(setting, str) else None
    if reference is None:
        return setting
    where, name = reference
    if not where.endswith(".py"):
        return setting
    return f"{load_file(Path(where)).__name__}:{name}"


def collect_sources() -> dict[str, SourceFile]:
    """Returns the source of the user's modules, by module name.

    These are the loaded modules that are not installed, and those that they import, even inside a function.
    """
    installed_folders = _installed_folders()
    # These are compared between the nodes instead of being sent, even if they are editable installs.
    checked_packages = {library.replace("-", "_") for library in CHECKED_LIBRARIES}
    paths_to_visit = [
        (name, vars(module).get("__file__"))
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    ]
    sources: dict[str, SourceFile] = {}
    total_bytes = 0
    while paths_to_visit:
        name, path = paths_to_visit.pop()
        if name in sources or name.partition(".")[0] in checked_packages or not isinstance(path, str):
            continue
        if path.startswith(installed_folders) or not path.endswith(".py") or not Path(path).is_file():
            continue
        content = Path(path).read_bytes()
        sources[name] = SourceFile(path, content)
        total_bytes += len(content)
        if total_bytes > MAX_SOURCE_BYTES:
            raise BadInput(
                f"cluster: with {path}, your code passes {MAX_SOURCE_BYTES >> 20} MB, the most that is sent "
                "to workers. Install its larger packages on every node instead"
            )
        package = name if path.endswith(_PACKAGE_FILE) else name.rpartition(".")[0]
        for imported in _imported_names(content, package):
            paths_to_visit += _module_paths(imported).items()

    # The main script must not run again on a worker. Its functions are pickled by value with the recipe.
    for script in ("__main__", "__mp_main__"):
        sources.pop(script, None)
    for name, source in list(sources.items()):
        _add_parent_packages(sources, name, Path(source.path))
    return sources


def _installed_folders() -> tuple[str, ...]:
    """Returns the path prefixes of installed modules, both as given and with symbolic links resolved."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    resolved = [str(Path(folder).resolve()) for folder in folders]
    return tuple(f"{folder}/" for folder in folders + resolved)


def _imported_names(content: bytes, package: str) -> Iterator[str]:
    """Yields the absolute dotted name of everything that the import statements of a source file name."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # Python reports the error if the module is ever imported.
        return
    package_depth = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package_depth:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def _module_paths(dotted_name: str) -> dict[str, str | None]:
    """For `a.b.c`, returns the files of those of `a`, `a.b` and `a.b.c` that are modules. It imports none."""
    name, *remaining = dotted_name.split(".")
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return {}
    paths = {}
    while spec is not None:
        paths[name] = spec.origin
        if not remaining or not spec.submodule_search_locations:
            break
        child = remaining.pop(0)
        name = f"{name}.{child}"
        spec = PathFinder.find_spec(child, list(spec.submodule_search_locations))
    return paths


def _add_parent_packages(sources: dict[str, SourceFile], name: str, path: Path) -> None:
    """Adds an empty `__init__.py` for each package above the module that is a folder without one."""
    folder = path.parent.parent if path.name == _PACKAGE_FILE else path.parent
    while name := name.rpartition(".")[0]:
        sources.setdefault(name, SourceFile(str(folder / _PACKAGE_FILE), b""))
        folder = folder.parent


class SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Imports the modules that `collect_sources` returned, without reading their files.

    A module's `__file__` is its path on the launcher, so it finds data beside it on a shared file system.
    """

    def __init__(self, sources: Mapping[str, SourceFile]) -> None:
        self._path_by_module = {name: source.path for name, source in sources.items()}
        self._content_by_path = {source.path: source.content for source in sources.values()}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._path_by_module:
            return None
        return importlib.util.spec_from_file_location(name, self._path_by_module[name], loader=self)

    def get_filename(self, fullname: str) -> str:
        return self._path_by_module[fullname]

    def get_data(self, path: str) -> bytes:
        if path in self._content_by_path:
            return self._content_by_path[path]
        return Path(path).read_bytes()
