"""Completes the folder of packages for `make gpu`: it registers Sapwood, and stands in for `datasets`.

TRL imports `datasets`, which with its dependencies is larger than all the other wheels together. The benchmark
only needs a list of rows from it.
"""

import importlib.util
import sys
import tomllib
from pathlib import Path

DATASETS = """
class Dataset(list):
    column_names = property(lambda self: list(self[0]))
    from_list = classmethod(lambda cls, rows: cls(rows))

    def remove_columns(self, names):
        return Dataset({key: value for key, value in row.items() if key not in names} for row in self)


class DatasetDict(dict): ...


class IterableDataset: ...


class IterableDatasetDict(dict): ...
"""


def register(site, name, version):
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


if __name__ == "__main__":
    site = Path(sys.argv[1])
    register(site, "sapwood", tomllib.loads(Path("pyproject.toml").read_text())["project"]["version"])
    if importlib.util.find_spec("datasets") is None:
        register(site, "datasets", "4.0.0")
        (site / "datasets.py").write_text(DATASETS)
