"""Reads the passages of a corpus from a data file, a folder of text files, or Python rows."""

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

PASSAGE_WORDS = 100
PASSAGE_CHARACTERS = 800

# A row that is a bare string is read as having the column `prompt`.
_TEXT_COLUMNS = ("text", "contents", "content", "passage", "body", "prompt")
_ID_COLUMNS = ("id", "_id", "doc_id", "docid", "document_id", "passage_id", "pid")
_TEXT_SUFFIXES = (".txt", ".md", ".rst")
_RECIPE_KEY = "env_options.corpus"


def to_passage(row: Mapping[str, Any], number: int | None = None) -> Passage:
    """Makes a passage of a row, or raises ValueError if the row has no text.

    A row without an id gets `number` as its id, or else a hash of its title and text.
    """
    column, value = first_of(row, _TEXT_COLUMNS)
    if is_blank(value):
        filled = [name for name in _TEXT_COLUMNS if not is_blank(lookup(row, name))]
        if filled:
            column, value = first_of(row, (filled[0],))
    if column is None or isinstance(value, list | dict):
        raise ValueError(f"a passage needs its text in `text` or `contents`; it has {list(row)!r:.120}")
    text = as_text(value)

    _, title = first_of(row, ("title",))
    if column == "contents" and is_blank(title) and text.startswith('"') and '"\n' in text:
        title, text = text[1:].split('"\n', 1)  # Search-R1 puts the title, in quotes, on the first line.
    title = "" if is_blank(title) else as_text(title)

    _, passage_id = first_of(row, _ID_COLUMNS)
    if is_blank(passage_id):
        passage_id = hash_value([title, text])[:16] if number is None else number
    fields = (as_text(passage_id).strip(), title, text)
    # Lone surrogates are replaced, because they cannot be stored as UTF-8.
    return Passage(*(field.encode(errors="replace").decode() for field in fields))


def _text_files(folder: Path) -> dict[str, Path]:
    """Returns the text files under a folder by their relative paths, in order and without hidden ones."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    files = {
        name: path
        for name, path in sorted(paths.items())
        if path.suffix.lower() in _TEXT_SUFFIXES and "/." not in f"/{name}" and path.is_file()
    }
    if not files:
        raise BadInput(f"{folder}: holds no file that ends in {', '.join(_TEXT_SUFFIXES)}")
    return files


def _folder_passages(folder: Path) -> Iterator[Passage]:
    """Cuts each text file into passages, whose ids have the form `path#number`."""
    for name, path in _text_files(folder).items():
        try:
            words = path.read_text(encoding="utf-8-sig").split()
        except UnicodeDecodeError:
            raise BadInput(f"{path}: not UTF-8 text; save the file as UTF-8") from None
        chunks = (
            " ".join(words[start : start + PASSAGE_WORDS]) for start in range(0, len(words), PASSAGE_WORDS)
        )
        pieces = (piece for chunk in chunks for piece in textwrap.wrap(chunk, PASSAGE_CHARACTERS))
        for number, piece in enumerate(pieces, 1):
            yield Passage(f"{name}#{number}", path.stem, piece)


def _row_passages(source: Any) -> Iterator[Passage]:
    """Yields a passage for each row, and raises BadInput if two have the same id."""
    places: dict[str, str] = {}
    for number, (place, row) in enumerate(read_rows(source, _RECIPE_KEY, ("text", "contents"))):
        try:
            passage = to_passage(row, number)
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        if passage.id in places:
            raise BadInput(f"{place}: the id `{passage.id:.60}` is already that of {places[passage.id]}")
        places[passage.id] = place
        yield passage


class Corpus:
    """A collection of passages, and the `digest` that identifies it.

    Files are only hashed at first. They are parsed when `passages` is called, which a cached index avoids.
    """

    def __init__(self, source: Any) -> None:
        path = Path(source) if isinstance(source, str | Path) else None
        self._source = source
        self._folder = path if path and path.is_dir() else None
        self._passages: list[Passage] | None = None
        try:
            if self._folder:
                files = _text_files(self._folder)
                self.digest = hash_value({name: hash_file(file) for name, file in files.items()})
            elif path and path.is_file():
                self.digest = hash_file(path)
            else:
                self.digest = hashlib.sha256(json.dumps(self.passages()).encode()).hexdigest()
        except OSError as error:
            raise BadInput(f"{_RECIPE_KEY}: cannot be read: {error}") from None

    def passages(self) -> list[Passage]:
        if self._passages is None:
            self._passages = list(
                _folder_passages(self._folder) if self._folder else _row_passages(self._source)
            )
        if not self._passages:
            raise BadInput(f"{_RECIPE_KEY}: holds no passages")
        return self._passages
