"""`make gpu-wheels`: downloads what `make gpu` needs besides torch, transformers and their dependencies.

python benchmarks/gpu/download.py FOLDER PYTHON_VERSION
"""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

PACKAGES = """accelerate annotated-types docstring-parser hypothesis iniconfig math-verify peft pluggy psutil
pydantic pytest pytest-timeout scipy sortedcontainers tenacity tomli-w trl typing-inspection"""
PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_27_x86_64", "manylinux_2_28_x86_64")


def download(folder, python_version, packages):
    target = ["--python-version", python_version, *(f"--platform={name}" for name in PLATFORMS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*command, *target, "--dest", folder, *packages], check=True, timeout=600)


def main(folder, python_version):
    if any(Path(folder).glob("*.whl")):
        sys.exit(f"{folder} holds wheels already, and two versions of one package cannot be installed.")
    download(folder, python_version, PACKAGES.split())
    # pydantic works with only one version of its core.
    with zipfile.ZipFile(next(Path(folder).glob("pydantic-*.whl"))) as wheel:
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA")))
    download(folder, python_version, re.findall(r"pydantic[-_]core==[\w.]+", metadata.decode()))
    print(f"{folder} holds {sum(path.stat().st_size for path in Path(folder).glob('*.whl')) / 1e6:.0f} MB.")


if __name__ == "__main__":
    main(*sys.argv[1:])
