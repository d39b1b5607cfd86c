"""Reads rows from any source of data: a file, a list of files, the Hub, a function or a Python iterable."""

import gzip
import io
import os
import sys
import traceback
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sapwood.data.columns import with_exact_names
from sapwood.data.csv_rows import csv_rows
from sapwood.data.file_lists import FORMATS, format_of, is_file_list, refuse_mixed
from sapwood.data.json_rows import json_rows
from sapwood.data.nested import without_nulls
from sapwood.errors import BadInput, missing_extra
from sapwood.settings import nearest
from sapwood.utils.text import redact
from sapwood.utils.usercode import load_object, split_reference

_PlacedRows = Iterator[tuple[str, Any]]


def read_rows(
    source: Any, name: str = "data", wanted: Collection[str] = (), split: str = "train"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row as a dict, with its place for error messages, such as "train.jsonl line 12".

    `name` stands in for the file name where the source is no file. `wanted` lists the columns that the
    recipe names, which help to find a CSV header. `split` is used for a Hub data set that names none.
    """
    for place, row in _source_rows(source, name, wanted, split):
        if isinstance(row, str):
            row = {"prompt": row}
        elif not isinstance(row, dict | Mapping):
            raise BadInput(f"{place}: a row must be an object with named columns, or text (got {row!r:.60})")
        yield place, with_exact_names(dict(row))


def _source_rows(source: Any, name: str, wanted: Collection[str], split: str) -> _PlacedRows:
    if is_file_list(source):
        return _file_list_rows(source, name, wanted, split)
    if path := _path_of(source):
        return _file_rows(path, path.name, wanted)
    if isinstance(source, str) and source.startswith("hub:"):
        return _hub_rows(source, split)
    if isinstance(source, str) and (reference := split_reference(source)):
        return _function_rows(load_object(source), f"{Path(reference[0]).name}:{reference[1]}")
    if callable(source):
        return _function_rows(source, name)
    return _python_rows(source, name)


def _file_list_rows(sources: Sequence[Any], name: str, wanted: Collection[str], split: str) -> _PlacedRows:
    """Yields the rows of several sources, one source after another."""
    refuse_mixed(sources, name)
    # Every path is checked first, so that a missing file is reported before a large one is read.
    paths = [_path_of(source) for source in sources]
    common_folder = os.path.commonpath([path.absolute().parent for path in paths if path] or [Path()])
    for source, path in zip(sources, paths, strict=True):
        if path:
            # The label keeps part of the path, because files in different folders may have the same name.
            rows = _file_rows(path, os.path.relpath(path, common_folder), wanted)
        else:
            rows = _source_rows(source, name, wanted, split)
        first_row = next(rows, None)
        if first_row is None:
            raise BadInput(f"{name}: {source} holds no rows")
        yield first_row
        yield from rows


def _path_of(source: Any) -> Path | None:
    """Returns the path of the file that a source names, or None if the source is not a file.

    Raises BadInput for a URL, a folder, a missing file or an unknown format.
    """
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
        raise BadInput(f"{path}: no such file{_missing_file_hint(path)}")
    if format_of(path) not in FORMATS:
        raise BadInput(f"{path}: the name must end in one of {', '.join(FORMATS)}, with or without .gz")
    return path


def _missing_file_hint(path: Path) -> str:
    """Returns the end of the error message for a missing file, which suggests what may have been meant."""
    if any(character in path.name for character in "*,]"):
        return """. Several files are written as a list, such as 'data.train=["a.jsonl", "b.jsonl"]'"""
    if not path.suffix:
        return ". A data set on the Hugging Face Hub is written hub:owner/name"
    neighbours = [file.name for file in path.parent.glob("*") if format_of(file) in FORMATS]
    return f"; {nearest(path.name, neighbours):.200}" if neighbours else ""


def _file_rows(path: Path, name: str, wanted: Collection[str]) -> _PlacedRows:
    file_format = format_of(path)
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: cannot be read: {error}") from None
    if file_format == ".parquet":
        return _parquet_rows(content, name)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{name} line {line}: not UTF-8 text; save the file as UTF-8") from None
    if file_format in (".csv", ".tsv"):
        return csv_rows(text, name, wanted, tabs=file_format == ".tsv")
    return json_rows(text, name)


def _parquet_rows(content: bytes, name: str) -> _PlacedRows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(io.BytesIO(content)).iter_batches(4096, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{name} row {number}", _without_arrow_padding(row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadInput(f"{name}: cannot be read as Parquet: {error}") from None


def _without_arrow_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Removes the null fields that Arrow adds to objects. `extra_info` reaches rewards as it was stored."""
    return {
        column: value if column == "extra_info" else without_nulls(value) for column, value in row.items()
    }


def _hub_rows(source: str, default_split: str) -> _PlacedRows:
    """Loads `hub:owner/name[:config][:split]`. A lone qualifier is a config if one has that name."""
    repository, *qualifiers = source.removeprefix("hub:").split(":")
    if not repository or len(qualifiers) > 2:
        raise BadInput(f"`{source}` is not of the form hub:owner/name[:config][:split]")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"`{source}`", "hub") from None
    try:
        if len(qualifiers) == 2:
            config, split = qualifiers
        elif not qualifiers:
            config, split = "", ""
        elif qualifiers[0] in datasets.get_dataset_config_names(repository):
            config, split = qualifiers[0], ""
        else:
            config, split = "", qualifiers[0]
        rows = datasets.load_dataset(repository, config or None, split=split or default_split)
    except Exception as error:  # The library has no common base class for its errors.
        raise BadInput(f"{source}: cannot be loaded: {type(error).__name__}: {error}") from error
    return _python_rows(rows, f"{Path(repository).name}:{split or default_split}")


def _function_rows(function: Any, name: str) -> _PlacedRows:
    """Yields the rows of a user's function or iterable, and reports anything that it raises as BadInput."""
    try:
        yield from _python_rows(function() if callable(function) else function, name)
    except BadInput:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name} line {frame.lineno}"
        raise BadInput(f"{name}: raised {type(error).__name__}: {error} ({where})") from error


def _python_rows(rows: Any, name: str) -> _PlacedRows:
    """Numbers the rows of an iterable, an Arrow table, a `datasets` data set or a pandas frame."""
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))
        raise BadInput(f"{name}: expected rows, but got a mapping of {keys:.80}. Pass one split, or a list")
    # These libraries are slow to import, and one that is not imported yet cannot have made `rows`.
    pyarrow = sys.modules.get("pyarrow")
    datasets = sys.modules.get("datasets")
    pandas = sys.modules.get("pandas")
    if pyarrow and isinstance(rows, pyarrow.Table):
        rows = map(_without_arrow_padding, rows.to_pylist())
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise BadInput(f"{name}: expected a file or an iterable of rows (got {rows!r:.60})")
    if datasets and isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        rows = map(_without_arrow_padding, rows)
    elif pandas and isinstance(rows, pandas.DataFrame):  # Iterating over a frame gives its column names.
        rows = rows.to_dict("records")
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))
