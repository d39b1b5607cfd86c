"""Runs in the sandbox or in the user's container: writes the workspace's files, and serves one request.

It is sent as source, so it uses only the standard library of Python 3.8. A command can tamper with this
process, so the caller checks every path and size in its answer.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

STARTED = "workspace started"
_OUTPUT_BYTES = 10_000  # This much is kept of the start of a command's output, and as much of its end.
_NOT_KEPT = (".git", "__pycache__", ".pytest_cache")


def write_files(files: Mapping[str, str | None]) -> None:
    for path in files:
        if os.path.isfile(path) or os.path.islink(path):
            os.remove(path)
    for path, text in files.items():
        if text is not None:
            if os.path.isdir(path):
                shutil.rmtree(path)
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(path, "wb") as file:
                file.write(text.encode(errors="surrogateescape"))


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return file.read().decode(errors="surrogateescape")


def _regular_files() -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each path with its size and what else a write changes. Links are neither followed nor listed."""
    folders = [""]
    while folders:
        folder = folders.pop()
        for entry in os.scandir(folder or "."):
            if entry.is_dir(follow_symlinks=False) and entry.name not in _NOT_KEPT:
                folders.append(f"{folder}{entry.name}/")
            elif entry.is_file(follow_symlinks=False):
                status = entry.stat()
                yield folder + entry.name, (status.st_size, status.st_ino, status.st_ctime_ns)


def _execute(command: list[str], seconds: float) -> tuple[int | None, str]:
    """Returns the exit status, which is None if time ran out, and the output."""
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert child.stdout
    output, deadline = b"", time.monotonic() + seconds
    while time.monotonic() < deadline:
        has_ended = child.poll() is not None
        is_ready = select.select([child.stdout], [], [], 0 if has_ended else 0.02)[0]
        chunk = os.read(child.stdout.fileno(), 65536) if is_ready else b""
        output += chunk
        if len(output) > 3 * _OUTPUT_BYTES:
            output = output[:_OUTPUT_BYTES] + b"\n[...]\n" + output[-_OUTPUT_BYTES:]
        if not chunk and has_ended:
            break
        if not chunk and is_ready:  # It has closed its output, and has yet to end.
            time.sleep(0.002)
    status = child.poll()
    with contextlib.suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    # The folder's own name may differ between runs, which would make an episode differ too.
    return status, output.decode(errors="replace").replace(os.getcwd() + "/", "")


def list_files() -> list[str]:
    return [path for path, _ in _regular_files()]


def read_file(path: str, most_bytes: int) -> str | None:
    is_inside = os.path.realpath(path).startswith(os.getcwd().rstrip("/") + "/")
    return _read(path) if is_inside and os.path.isfile(path) and os.path.getsize(path) <= most_bytes else None


def run_command(command: str, seconds: float, most_bytes: int) -> dict[str, Any]:
    before = dict(_regular_files())
    time.sleep(0.011)  # File times advance in ticks, and a write must not share one with the files above.
    python = shlex.quote(sys.executable)
    names = {"python": python, "python3": python, "pytest": f"{python} -m pytest"}
    functions = "".join(f'{name}() {{ {meaning} "$@"; }}; ' for name, meaning in names.items())
    status, output = _execute(["sh", "-c", functions + command], seconds)
    after = dict(_regular_files())
    written = [path for path in after if after[path] != before.get(path)]
    changes = None
    if sum(after[path][0] + len(path) for path in written) <= most_bytes:
        changes = {**dict.fromkeys(before.keys() - after.keys()), **{path: _read(path) for path in written}}
    return {"status": status, "output": output, "changes": changes}


def _shadows_a_library(path: str, import_roots: list[str]) -> bool:
    from importlib.util import find_spec

    for root in import_roots:
        if path.startswith(root):
            entry = path[len(root) :].partition("/")[0]
            name = entry.partition(".")[0]
            is_new_module = name.isidentifier() and not os.path.exists(root + entry)
            if is_new_module and (name in sys.modules or find_spec(name)):
                return True
    return False


def run_pytest(
    runner: str, changes: Mapping[str, str | None], tests: Mapping[str, str], seconds: float
) -> dict[str, Any]:
    import tempfile
    from importlib.util import find_spec

    if not find_spec("pytest"):
        return {"missing": True}
    roots = ["", "src/", *{os.path.dirname(path) + "/" for path in tests}]
    write_files({path: text for path, text in changes.items() if not _shadows_a_library(path, roots)})
    write_files(tests)
    result = os.path.join(tempfile.mkdtemp(), "outcomes")
    paths = [path for path in tests if path.endswith(".py") and not path.endswith("conftest.py")]
    status, output = _execute([sys.executable, "-c", runner, result, *paths], seconds)
    outcomes = json.loads(_read(result)) if os.path.isfile(result) else {}
    return {"outcomes": outcomes, "output": "timed out" if status is None else output}


def serve(is_sandbox: bool, files: Mapping[str, str | None], request: str, *arguments: Any) -> None:
    """Prints one line when the files are in place, and then the request's result as a line of JSON."""
    sys.path[:] = filter(None, sys.path)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    if is_sandbox:  # It starts in its temporary folder, and its interpreter has no `site`.
        os.mkdir("project")
        os.chdir("project")
        os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    write_files(files)
    print(STARTED, flush=True)
    print(json.dumps(globals()[request](*arguments)), flush=True)
