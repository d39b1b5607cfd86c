"""Reads passages from a file of rows, a folder of text files, or Python."""

import hashlib
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sapwood.data.columns import first_of, is_blank, lookup
from sapwood.data.files import read_rows
from sapwood.data.templates import as_text
from sapwood.errors import BadInput
from sapwood.features.search.protocol import Passage
from sapwood.runs.hashes import hash_file, hash_value

PASSAGE_WORDS, PASSAGE_CHARACTERS = 100, 800

_TEXTS = ("text", "contents", "content", "passage", "body", "prompt")  # a bare string is read as `prompt`
_IDS = ("id", "_id", "doc_id", "docid", "document_id", "passage_id", "pid")
_TEXT_FILES = (".txt", ".md", ".rst")
_NAME = "env_options.corpus"


def to_passage(row: Mapping[str, Any], number: int | None = None) -> Passage:
    """A row without an id has its number, or else a hash of its text. Raises ValueError."""
    column, value = first_of(row, _TEXTS)
    if is_blank(value) and (full := [name for name in _TEXTS if not is_blank(lookup(row, name))]):
        column, value = first_of(row, (full[0],))
    if column is None or isinstance(value, list | dict):
        raise ValueError(f"a passage needs its text in `text` or `contents`; it has {list(row)!r:.120}")
    text, title = as_text(value), first_of(row, ("title",))[1]
    if column == "contents" and is_blank(title) and text.startswith('"') and '"\n' in text:
        title, text = text[1:].split('"\n', 1)  # Search-R1 puts the title, in quotes, on the first line
    title = "" if is_blank(title) else as_text(title)
    if is_blank(name := first_of(row, _IDS)[1]):
        name = hash_value([title, text])[:16] if number is None else number
    whole = (part.encode(errors="replace").decode() for part in (as_text(name).strip(), title, text))
    return Passage(*whole)


def _text_files(folder: Path) -> dict[str, Path]:
    names = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    files = {
        name: path
        for name, path in sorted(names.items())
        if path.suffix.lower() in _TEXT_FILES and "/." not in f"/{name}" and path.is_file()
    }
    if not files:
        raise BadInput(f"{folder}: holds no file that ends in {', '.join(_TEXT_FILES)}")
    return files


def _folder_passages(folder: Path) -> Iterator[Passage]:
    for name, path in _text_files(folder).items():
        try:
            words = path.read_text(encoding="utf-8-sig").split()
        except UnicodeDecodeError:
            raise BadInput(f"{path}: not UTF-8 text; save the file as UTF-8") from None
        runs = (" ".join(words[at : at + PASSAGE_WORDS]) for at in range(0, len(words), PASSAGE_WORDS))
        pieces = (piece for run in runs for piece in textwrap.wrap(run, PASSAGE_CHARACTERS))
        for number, piece in enumerate(pieces, 1):
            yield Passage(f"{name}#{number}", path.stem, piece)


def _row_passages(source: Any) -> Iterator[Passage]:
    places: dict[str, str] = {}
    for number, (place, row) in enumerate(read_rows(source, _NAME, ("text", "contents"))):
        try:
            passage = to_passage(row, number)
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        if passage.id in places:
            raise BadInput(f"{place}: the id `{passage.id:.60}` is already that of {places[passage.id]}")
        places[passage.id] = place
        yield passage


class Corpus:
    """Files are only hashed until their passages are asked for."""

    def __init__(self, source: Any) -> None:
        path = Path(source) if isinstance(source, str | Path) else None
        self._source, self._folder = source, path if path and path.is_dir() else None
        self._read: list[Passage] | None = None
        try:
            if self._folder:
                files = _text_files(self._folder)
                self.digest = hash_value({name: hash_file(file) for name, file in files.items()})
            elif path and path.is_file():
                self.digest = hash_file(path)
            else:
                self.digest = hashlib.sha256(json.dumps(self.passages()).encode()).hexdigest()
        except OSError as error:
            raise BadInput(f"{_NAME}: cannot be read: {error}") from None

    def passages(self) -> list[Passage]:
        if self._read is None:
            self._read = list(_folder_passages(self._folder) if self._folder else _row_passages(self._source))
        if not self._read:
            raise BadInput(f"{_NAME}: holds no passages")
        return self._read
