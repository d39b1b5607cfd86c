"""The core stands without any one feature, and a class can be found by its name alone."""

import ast
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import sapwood

PACKAGE = Path(sapwood.__file__).parent
FEATURES = sorted(path.parent.name for path in PACKAGE.glob("features/*/__init__.py"))

# Importing torch takes most of the time, so one process does it and forks for each copy of the package.
TRAIN_WITH_EACH_COPY = """
import os, sys, traceback
import torch._dynamo, peft, transformers.models.llama.modeling_llama

model, *copies = sys.argv[1:]
for copy in copies:
    if not os.fork():
        try:
            sys.path.insert(0, copy)
            import sapwood
            assert sapwood.__file__.startswith(copy)
            small = {"rollout": {"prompts": 2, "group_size": 2, "max_tokens": 2}, "data": {"eval_limit": 2}}
            run = sapwood.train("quickstart", model=model, out=copy + "/run", steps=1, **small)
            print("trained", os.path.basename(copy), run.status, flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def test_the_quickstart_trains_with_any_one_feature_deleted_and_with_all(models, tmp_path):
    deleted = {name: [name] for name in FEATURES} | {"all": FEATURES}
    for name, features in deleted.items():
        package = shutil.copytree(PACKAGE, tmp_path / name / "sapwood")
        for feature in features:
            shutil.rmtree(package / "features" / feature)
    command = [sys.executable, "-c", TRAIN_WITH_EACH_COPY, models(), *(tmp_path / name for name in deleted)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    trained = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("trained ")]
    assert len(FEATURES) >= 7 and trained == [[name, "finished"] for name in deleted], done.stderr


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE)))
    assert len(places) > 100 and {name: paths for name, paths in places.items() if len(paths) > 1} == {}
