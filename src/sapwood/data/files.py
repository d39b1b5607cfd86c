"""Turns any source of data into rows, each with the place that it came from."""

import gzip
import io
import os
import sys
import traceback
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.data.columns import with_fixed_names
from sapwood.data.csv_rows import csv_rows
from sapwood.data.file_lists import FORMATS, format_of, is_file_list, refuse_mixed
from sapwood.data.json_rows import json_rows
from sapwood.data.nested import without_nulls
from sapwood.errors import BadInput, missing_extra
from sapwood.settings import nearest
from sapwood.utils.text import redact
from sapwood.utils.usercode import load_object, split_reference

Rows = Iterator[tuple[str, Any]]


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
    if is_file_list(source):
        return _listed_rows(source, name, wanted, split)
    if path := _path_of(source):
        return _file_rows(path, path.name, wanted)
    if isinstance(source, str) and source.startswith("hub:"):
        return _hub_rows(source, split)
    if isinstance(source, str) and (reference := split_reference(source)):
        return _function_rows(load_object(source), f"{Path(reference[0]).name}:{reference[1]}")
    return _function_rows(source, name) if callable(source) else _python_rows(source, name)


def _listed_rows(sources: Sequence[Any], name: str, wanted: Collection[str], split: str) -> Rows:
    refuse_mixed(sources, name)
    paths = [_path_of(source) for source in sources]  # a missing file shows before a large one is read
    folder = os.path.commonpath([path.absolute().parent for path in paths if path] or [Path()])
    for source, path in zip(sources, paths, strict=True):
        # Files in different folders may have the same name.
        label = os.path.relpath(path, folder) if path else source
        rows = _file_rows(path, label, wanted) if path else _read(source, name, wanted, split)
        if (first := next(rows, None)) is None:
            raise BadInput(f"{name}: {source} holds no rows")
        yield first
        yield from rows


def _path_of(source: Any) -> Path | None:
    """The file that a source names, which is checked; or None for a source of another kind."""
    if isinstance(source, str) and source.startswith("hub:"):
        return None
    if isinstance(source, str) and "://" in source:
        raise BadInput(f"{redact(source)}: addresses are not fetched; download the file, and name that")
    if not isinstance(source, str | os.PathLike) or (isinstance(source, str) and split_reference(source)):
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        raise BadInput(f"{path}: is a folder; name one file in it, or a list of files")
    if not path.exists():
        beside = [file.name for file in path.parent.glob("*") if format_of(file) in FORMATS]
        hint = f"; {nearest(path.name, beside):.200}" if beside else ""
        if {*"*,]"} & {*path.name}:
            hint = """. Several files are written as a list, such as 'data.train=["a.jsonl", "b.jsonl"]'"""
        elif not path.suffix:
            hint = ". A data set on the Hugging Face Hub is written hub:owner/name"
        raise BadInput(f"{path}: no such file{hint}")
    if format_of(path) not in FORMATS:
        raise BadInput(f"{path}: the name must end in one of {', '.join(FORMATS)}, with or without .gz")
    return path


def _file_rows(path: Path, name: str, wanted: Collection[str]) -> Rows:
    kind = format_of(path)
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix.lower() == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: cannot be read: {error}") from None
    if kind == ".parquet":
        return _parquet_rows(content, name)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{name} line {line}: not UTF-8 text; save the file as UTF-8") from None
    if kind in (".csv", ".tsv"):
        return csv_rows(text, name, wanted, tabs=kind == ".tsv")
    return json_rows(text, name)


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
    return {
        column: value if column == "extra_info" else without_nulls(value) for column, value in row.items()
    }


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
    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(rows, pyarrow.Table):
        rows = map(_unpadded, rows.to_pylist())
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise BadInput(f"{name}: expected a file or an iterable of rows (got {rows!r:.60})")
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        rows = map(_unpadded, rows)
    elif pandas and isinstance(rows, pandas.DataFrame):  # iterating one gives its column names
        rows = rows.to_dict("records")
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))
