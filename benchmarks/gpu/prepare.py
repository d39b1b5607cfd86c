"""Completes the folder of packages for `make gpu`: it registers Sapwood, and stands in for `datasets`.

TRL imports `datasets`, pandas and pyarrow, which are larger than all the other wheels together. The benchmark
needs only a list of rows from the first, and nothing from the others.
"""

import importlib.util
import sys
import tomllib
from pathlib import Path

DATASETS = """
class Dataset(list):
    cache_files = ()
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
    missing = [name for name in ("datasets", "pandas", "pyarrow") if importlib.util.find_spec(name) is None]
    if "datasets" in missing:
        register(site, "datasets", "4.0.0")
        (site / "datasets.py").write_text(DATASETS)
    if "pandas" in missing:
        (site / "pandas.py").write_text("DataFrame = Series = type('Absent', (), {})\n")
    if "pyarrow" in missing:
        (site / "pyarrow").mkdir()
        for name in ("__init__", "compute", "parquet", "types"):
            (site / "pyarrow" / f"{name}.py").write_text("Array = Table = type('Absent', (), {})\n")
