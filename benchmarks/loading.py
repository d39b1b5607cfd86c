"""Whether loading grows in step with the data: read, split, look for overlap, and fingerprint.

python benchmarks/loading.py --formats jsonl csv parquet
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow
import pyarrow.csv
import pyarrow.parquet

from sapwood.data.tasks import DataConfig, load_tasks

QUESTION = "A farm has {} hens and buys {} more. How many hens does it have now?"


def write(path: Path, count: int) -> None:
    rows = [{"question": QUESTION.format(n, n % 97), "answer": n + n % 97} for n in range(count)]
    if path.suffix == ".jsonl":
        path.write_text("".join(f"{row}\n".replace("'", '"') for row in rows))
    else:
        save = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
        save(pyarrow.Table.from_pylist(rows), path)


def load(path: Path, count: int) -> tuple[float, float]:
    start = time.perf_counter()
    sets = load_tasks(DataConfig(train=path))
    assert sets.fingerprint and len(sets.train) + len(sets.held_out["held_out"]) == count
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["jsonl"], choices=["jsonl", "csv", "parquet"])
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        for kind in parser.parse_args().formats:
            path, seconds = Path(folder, f"tasks.{kind}"), []
            for count in (100_000, 1_000_000):
                fresh.submit(write, path, count).result()
                taken, megabytes = fresh.submit(load, path, count).result()
                seconds.append(taken)
                print(f"{kind}: {count:,} tasks in {taken:.2f} s, peak {megabytes:.0f} MiB")
            print(f"{kind}: {seconds[1] / seconds[0]:.1f} times as long")
