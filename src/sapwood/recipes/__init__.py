"""The bundled recipes: each a TOML file, with the Python file of the same name that it may refer to."""

from pathlib import Path


def bundled() -> dict[str, Path]:
    paths = sorted(Path(__file__).parent.glob("*.toml"))
    return {path.stem: path for path in paths if "." not in path.stem}


def earlier_versions(name: str) -> list[Path]:
    """Returns the forms in which a bundled recipe was released before, so that their runs still resume."""
    return sorted(Path(__file__).parent.glob(f"{name}.*.toml"))
