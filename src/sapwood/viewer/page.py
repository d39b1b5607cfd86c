"""Puts the page together, with its scripts linked for the server or embedded for a standalone file."""

import base64
import importlib.util
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from string import Template
from typing import Any

from sapwood.errors import BadInput
from sapwood.runs.files import to_json, write_whole
from sapwood.viewer.reader import RunReader, open_runs

EMBEDDED_EPISODE_BYTES = 20_000_000

_STATIC = Path(__file__).parent / "static"
_OWN_SCRIPTS = (
    "common",
    "source",
    "series",
    "curves",
    "transcript",
    "episodes",
    "trajectories",
    "tables",
    "main",
)


def scripts() -> dict[str, Path]:
    """By name, in the order in which they run. Plotly is the bundle that its Python package ships."""
    plotly = importlib.util.find_spec("plotly")
    if plotly is None or plotly.origin is None:
        raise BadInput("the page draws its charts with plotly, which is not installed: pip install plotly")
    bundle = Path(plotly.origin).parent / "package_data" / "plotly.min.js"
    return {f"{name}.js": _STATIC / f"{name}.js" for name in _OWN_SCRIPTS} | {"plotly.js": bundle}


def render(sources: Iterable[str], embedded: Any = None) -> str:
    """`sources` are the addresses of the scripts. No other script may run, and nothing else may load."""
    *own, plotly = sources
    nonce = secrets.token_hex(16)
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data: blob:; "
        "base-uri 'none'; form-action 'none'" + ("; connect-src 'self'" if embedded is None else "")
    )
    return Template((_STATIC / "index.html").read_text(encoding="utf-8")).substitute(
        policy=policy,
        nonce=nonce,
        plotly=plotly,
        style=(_STATIC / "style.css").read_text(encoding="utf-8"),
        embedded=to_json(embedded).replace("<", "\\u003c"),
        scripts="\n".join(f'<script defer nonce="{nonce}" src="{src}"></script>' for src in own),
    )


def _spread(count: int) -> Iterator[int]:
    """The last, the first, then ever finer between them, so that any prefix covers the whole run."""
    inner = sorted(range(1, count - 1), key=lambda index: -(index & -index))
    yield from dict.fromkeys([count - 1, 0, *inner] if count else ())


def _embed(run: RunReader, room: int) -> dict[str, Any]:
    overview = run.overview()
    files, episodes = overview["files"], {}
    # Training and each evaluation set take turns, so that none crowds out the others.
    turns = []
    for name in dict.fromkeys(file["set"] for file in files):
        of_set = [file["name"] for file in files if file["set"] == name]
        turns += [(turn, of_set[index]) for turn, index in enumerate(_spread(len(of_set)))]
    for _, name in sorted(turns):
        text = run.episodes(name).decode(errors="replace")
        if (size := len(json.dumps(text)) + 5 * text.count("<")) <= room:
            episodes[name], room = text, room - size
    overview["files"] = [file for file in files if file["name"] in episodes]
    overview["files_left_out"] = len(files) - len(episodes)
    return {"overview": overview, "ledger": run.ledger(), "episodes": episodes}


def write_page(runs: Sequence[Path], out: Path) -> None:
    """Writes one page that needs no server. The runs share EMBEDDED_EPISODE_BYTES of episodes equally."""
    readers = open_runs(runs)
    if out.suffix.lower() not in (".html", ".htm"):  # also keeps a slip from overwriting a run's files
        raise BadInput(f"{out}: the page's name must end in .html")
    embedded = [_embed(run, EMBEDDED_EPISODE_BYTES // len(readers)) for run in readers]
    sources = [
        "data:text/javascript;charset=utf-8;base64," + base64.b64encode(path.read_bytes()).decode()
        for path in scripts().values()
    ]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, render(sources, embedded))
    except OSError as error:
        raise BadInput(f"{out}: cannot be written: {error.strerror}") from None
