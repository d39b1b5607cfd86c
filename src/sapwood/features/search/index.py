"""The embedded retriever: BM25 over a corpus, with its index and passages cached on disk."""

import os
import re
import shutil
import tempfile
import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

import bm25s
import numpy as np
import pyarrow
from bm25s.stopwords import STOPWORDS_EN

from sapwood.errors import BadInput
from sapwood.features.search.corpus import Corpus
from sapwood.features.search.protocol import Passage
from sapwood.runs.files import read_json, write_whole
from sapwood.runs.hashes import hash_file, hash_value

_VERSION = 1  # Raise this when the same corpus would give other passages or words.
_STOP_WORDS = frozenset(STOPWORDS_EN)


@cache
def _word_pattern() -> re.Pattern[str]:
    """Returns the pattern of a word.

    A vowel sign belongs to its word, and each Chinese or Japanese character is a word by itself.
    """
    marks = "".join(
        char for char in map(chr, range(0x300, 0x1100)) if unicodedata.category(char).startswith("M")
    )
    ideographs = "\u3040-\u30ff\u3400-\u9fff"
    return re.compile(rf"[{ideographs}]|(?:[^\W_{ideographs}]+[{marks}]*)+")


def words(text: str) -> list[str]:
    """Returns the terms under which a text is indexed: its case-folded words, without English stop words."""
    all_words = _word_pattern().findall(unicodedata.normalize("NFKC", text).casefold())
    return [word for word in all_words if word not in _STOP_WORDS]


def _write(corpus: Corpus, folder: Path) -> None:
    """Builds the index of a corpus in `folder`. The checksum is written last, to mark it complete."""
    passages = corpus.passages()
    vocabulary: dict[str, int] = defaultdict(lambda: len(vocabulary))
    documents = [
        [vocabulary[word] for word in words(f"{passage.title} {passage.text}")] for passage in passages
    ]
    if not vocabulary:
        raise BadInput("env_options.corpus: its passages hold no word to search for")
    scorer = bm25s.BM25()
    scorer.index((documents, dict(vocabulary)), show_progress=False)
    scorer.save(folder, show_progress=False)
    columns = [pyarrow.array(column, pyarrow.large_string()) for column in zip(*passages, strict=True)]
    table = pyarrow.table(columns, names=Passage._fields)
    with pyarrow.ipc.new_file(str(folder / "passages.arrow"), table.schema) as file:
        file.write(table)
    write_whole(folder / "seal.json", f'{{"sha256": "{_checksum(folder)}"}}')


def _checksum(folder: Path) -> str:
    return hash_value([hash_file(path) for path in sorted(folder.iterdir()) if path.name != "seal.json"])


def _is_intact(folder: Path) -> bool:
    """Returns whether the folder holds an index whose files match their saved checksum."""
    try:
        return read_json(folder / "seal.json")["sha256"] == _checksum(folder)
    except (OSError, ValueError, KeyError):
        return False


def _cached_index(corpus: Corpus) -> Path:
    """Returns the cache folder of the corpus's index, and builds the index if it is missing or damaged."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sapwood", "bm25")
    folder = root / hash_value([corpus.digest, _VERSION, bm25s.__version__])[:32]
    try:
        if not _is_intact(folder):
            root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                built = Path(scratch, "index")
                built.mkdir()
                _write(corpus, built)
                if not _is_intact(folder):  # Another process may have been building it too.
                    shutil.rmtree(folder, ignore_errors=True)
                    built.rename(folder)
    except OSError as error:
        if not _is_intact(folder):
            raise BadInput(f"{root}: cannot hold the index ({error}); set XDG_CACHE_HOME") from None
    return folder


class Bm25Index:
    """Searches a corpus with BM25. The index and the passages are memory-mapped from the cache."""

    def __init__(self, corpus: Corpus) -> None:
        folder = _cached_index(corpus)
        self._scorer = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(folder / "passages.arrow"))).read_all()

    def ids(self) -> set[str]:
        return set(self._table["id"].to_pylist())

    def search(self, query: str, top_k: int) -> list[Passage]:
        """Returns the best passages that share a word with the query. Ties keep the order of the corpus."""
        term_ids = self._scorer.get_tokens_ids(words(query))
        if not term_ids:
            return []
        scores = self._scorer.get_scores_from_ids(term_ids)
        rows = np.flatnonzero(scores)
        if len(rows) > top_k:
            cutoff = np.partition(scores[rows], -top_k)[-top_k]
            rows = rows[scores[rows] >= cutoff]
        best = rows[np.argsort(-scores[rows], kind="stable")[:top_k]]
        return [Passage(*(column[int(row)].as_py() for column in self._table.columns)) for row in best]
