"""Puts the page together, with its scripts linked for the server or embedded for a standalone file."""

import base64
import importlib.util
import json
import secrets
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any

from sapwood.errors import BadInput
from sapwood.runs.files import to_json, write_whole
from sapwood.viewer.reader import RunReader, open_runs

EMBEDDED_EPISODE_BYTES = 20_000_000

_STATIC = Path(__file__).parent / "static"
_PAGE_SCRIPTS = (
    "common",
    "address",
    "source",
    "series",
    "stage_marks",
    "curves",
    "transcript",
    "filters",
    "episodes",
    "evaluations",
    "compare",
    "trajectories",
    "tables",
    "header",
    "main",
)


def scripts() -> dict[str, Path]:
    """Returns the path of each of the page's scripts by name. The last is the bundle that plotly ships."""
    plotly = importlib.util.find_spec("plotly")
    if plotly is None or plotly.origin is None:
        raise BadInput("the page draws its charts with plotly, which is not installed: pip install plotly")
    bundle = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return {f"{name}.js": _STATIC / f"{name}.js" for name in _PAGE_SCRIPTS} | {"plotly.js": bundle}


def render(sources: Iterable[str], embedded: Any = None) -> str:
    """Returns the page's HTML, with a content security policy that lets only its own scripts run.

    `sources` are the scripts' addresses, in the order of `scripts()`. `embedded` is the runs' data for a
    standalone page. Without it, the page fetches the data from its server.
    """
    *page_scripts, plotly = sources
    nonce = secrets.token_hex(16)
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'"
    )
    if embedded is None:
        policy += "; connect-src 'self'"
    return Template((_STATIC / "index.html").read_text(encoding="utf-8")).substitute(
        policy=policy,
        nonce=nonce,
        plotly=plotly,
        style=(_STATIC / "style.css").read_text(encoding="utf-8"),
        embedded=to_json(embedded).replace("<", "\\u003c"),
        scripts="\n".join(f'<script defer nonce="{nonce}" src="{src}"></script>' for src in page_scripts),
    )


def _coarse_to_fine(count: int) -> list[int]:
    """Orders range(count) as last, first, then ever finer between them, so any prefix spans the range."""
    if not count:
        return []
    # `index & -index` is the largest power of two that divides the index.
    inner = sorted(range(1, count - 1), key=lambda index: -(index & -index))
    return list(dict.fromkeys([count - 1, 0, *inner]))


def _embedded_data(run: RunReader, bytes_left: int) -> dict[str, Any]:
    """Returns a run's data for a standalone page, with as many episode files as fit in `bytes_left`."""
    overview = run.overview()
    files = overview["files"]
    # Training and each held-out set, in each stage, take turns, so that none crowds out the others.
    ranked_names = []
    for kind in dict.fromkeys((file["set"], file["stage"]) for file in files):
        names = [file["name"] for file in files if (file["set"], file["stage"]) == kind]
        ranked_names += [(rank, names[index]) for rank, index in enumerate(_coarse_to_fine(len(names)))]
    episodes = {}
    for _, name in sorted(ranked_names):
        text = run.episodes(name).decode(errors="replace")
        size = len(json.dumps(text)) + 5 * text.count("<")  # `render` writes each "<" as six characters.
        if size <= bytes_left:
            episodes[name] = text
            bytes_left -= size
    overview["files"] = [file for file in files if file["name"] in episodes]
    overview["files_left_out"] = len(files) - len(episodes)
    overview["saved_at"] = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    del overview["path"]  # The page will be opened elsewhere.
    return {"overview": overview, "ledger": run.ledger(), "episodes": episodes}


def write_page(runs: Sequence[Path], out: Path) -> None:
    """Writes one page that needs no server. The runs share EMBEDDED_EPISODE_BYTES of episodes equally."""
    readers = open_runs(runs)
    if out.suffix.lower() not in (".html", ".htm"):  # This also keeps a slip from overwriting a run's files.
        raise BadInput(f"{out}: the page's name must end in .html")
    embedded = [_embedded_data(run, EMBEDDED_EPISODE_BYTES // len(readers)) for run in readers]
    sources = [
        "data:text/javascript;charset=utf-8;base64," + base64.b64encode(path.read_bytes()).decode()
        for path in scripts().values()
    ]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, render(sources, embedded))
    except OSError as error:
        raise BadInput(f"{out}: cannot be written: {error.strerror}") from None
