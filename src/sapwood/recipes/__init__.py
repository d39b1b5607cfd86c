"""The bundled recipes: each a TOML file, with the Python file of the same name that it may refer to."""

from pathlib import Path


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
