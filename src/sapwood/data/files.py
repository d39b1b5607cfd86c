"""Turns any source of data into rows, each with the place that it came from."""

import gzip
import io
import os
import sys
import traceback
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.config import nearest
from sapwood.data.columns import with_fixed_names
from sapwood.data.csv_rows import csv_rows
from sapwood.data.json_rows import json_rows
from sapwood.errors import BadInput, missing_extra
from sapwood.text import redact
from sapwood.usercode import load_object, split_reference

Rows = Iterator[tuple[str, Any]]

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(
    source: Any, name: str = "data", wanted: Collection[str] = (), split: str = "train"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """`name` is for rows with no file; `wanted` columns help to find a header; `split` is a hub default."""
    for place, row in _read(source, name, wanted, split):
        if isinstance(row, str):
            row = {"prompt": row}
        elif not isinstance(row, dict | Mapping):
            raise BadInput(f"{place}: a row must be an object with named columns, or text (got {row!r:.60})")
        yield place, with_fixed_names(dict(row))


def _read(source: Any, name: str, wanted: Collection[str], split: str) -> Rows:
    if isinstance(source, str) and source.startswith("hub:"):
        return _hub_rows(source, split)
    if isinstance(source, str) and "://" in source:
        raise BadInput(f"{redact(source)}: addresses are not fetched; download the file, and name that")
    if isinstance(source, str) and (reference := split_reference(source)):
        return _function_rows(load_object(source), f"{Path(reference[0]).name}:{reference[1]}")
    if isinstance(source, str | os.PathLike):
        return _file_rows(Path(source).expanduser(), wanted)
    return _function_rows(source, name) if callable(source) else _python_rows(source, name)


def _file_rows(path: Path, wanted: Collection[str]) -> Rows:
    if path.is_dir():
        raise BadInput(f"{path}: is a folder; name one file in it")
    if not path.exists():
        beside = [file.name for file in path.parent.glob("*") if _format(file) in _FORMATS]
        hint = f"; {nearest(path.name, beside):.200}" if beside else ""
        if not path.suffix:
            hint = ". A data set on the Hugging Face Hub is written hub:owner/name"
        raise BadInput(f"{path}: no such file{hint}")
    kind = _format(path)
    if kind not in _FORMATS:
        raise BadInput(f"{path}: the name must end in one of {', '.join(_FORMATS)}, with or without .gz")
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix.lower() == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: cannot be read: {error}") from None
    if kind == ".parquet":
        return _parquet_rows(content, path.name)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path.name} line {line}: not UTF-8 text; save the file as UTF-8") from None
    if kind in (".csv", ".tsv"):
        return csv_rows(text, path.name, wanted, tabs=kind == ".tsv")
    return json_rows(text, path.name)


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parquet_rows(content: bytes, name: str) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(content)).iter_batches(4096, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{name} row {number}", _unpadded(row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadInput(f"{name}: cannot be read as Parquet: {error}") from None


def _unpadded(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow pads each object in a column with the others' fields, as nulls. A prompt would show them."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(member) for key, member in value.items() if member is not None}
        return [strip(member) for member in value] if isinstance(value, list) else value

    return {column: value if column == "extra_info" else strip(value) for column, value in row.items()}


def _hub_rows(source: str, default_split: str) -> Rows:
    repository, *rest = source.removeprefix("hub:").split(":")
    if not repository or len(rest) > 2:
        raise BadInput(f"`{source}` is not of the form hub:owner/name[:config][:split]")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"`{source}`", "hub") from None
    try:
        if len(rest) == 1 and rest[0] not in datasets.get_dataset_config_names(repository):
            rest.insert(0, "")
        config, split = [*rest, "", ""][:2]
        rows = datasets.load_dataset(repository, config or None, split=split or default_split)
    except Exception as error:  # the library has no common base for its errors
        raise BadInput(f"{source}: cannot be loaded: {type(error).__name__}: {error}") from error
    return _python_rows(rows, f"{Path(repository).name}:{split or default_split}")


def _function_rows(function: Any, name: str) -> Rows:
    try:
        yield from _python_rows(function() if callable(function) else function, name)
    except BadInput:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name} line {frame.lineno}"
        raise BadInput(f"{name}: raised {type(error).__name__}: {error} ({where})") from error


def _python_rows(rows: Any, name: str) -> Rows:
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))
        raise BadInput(f"{name}: expected rows, but got a mapping of {keys:.80}. Pass one split, or a list")
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise BadInput(f"{name}: expected a file or an iterable of rows (got {rows!r:.60})")
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        rows = map(_unpadded, rows)
    elif pandas and isinstance(rows, pandas.DataFrame):  # iterating one gives its column names
        rows = rows.to_dict("records")
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))
