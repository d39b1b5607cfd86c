"""Times the embedded retriever: python benchmarks/retrieval.py corpus.jsonl questions.jsonl

The larger corpus is ten copies of the given one, so every word has ten times the matches.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean, quantiles

from sapwood.data.files import read_rows
from sapwood.features.search.corpus import Corpus
from sapwood.features.search.index import Bm25Index


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def measure(path, questions):
    _, building = timed(lambda: Bm25Index(Corpus(path)))
    index, opening = timed(lambda: Bm25Index(Corpus(path)))
    results, seconds = zip(
        *(timed(lambda row=row: index.search(row["question"], 3)) for row in questions), strict=True
    )
    recall = fmean(
        len({one.id for one in found} & set(row["gold_ids"])) / len(row["gold_ids"])
        for row, found in zip(questions, results, strict=True)
    )
    print(f"{len(index.ids()):,} passages: indexed in {building:.1f} s, opened again in {opening:.2f} s")
    print(
        f"  query: {1e3 * fmean(seconds):.2f} ms, 99% under {1e3 * quantiles(seconds, n=100)[-1]:.2f}; "
        f"the question finds {recall:.0%} of its gold passages in the top 3"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("questions", type=Path)
    options = parser.parse_args()
    rows, questions = ([row for _, row in read_rows(path)] for path in (options.corpus, options.questions))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        measure(options.corpus, questions)
        copies = (row | {"id": f"{row['id']}{'+' * copy}"} for copy in range(10) for row in rows)
        (larger := Path(folder, "larger.jsonl")).write_text("\n".join(map(json.dumps, copies)))
        measure(larger, questions)


if __name__ == "__main__":
    main()
