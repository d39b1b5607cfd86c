import functools
import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tiny models are fastest on one thread, and no test may reach the hub.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

_startup = str(Path(__file__).parent / "support" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_startup, os.environ.get("PYTHONPATH")]))

# A shell's background job inherits an ignored Ctrl-C, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The slowest files go first, so that the workers end together on short ones.
SLOWEST = [
    "cluster/test_runs.py",
    "cluster/test_learners.py",
    "cluster/test_launcher.py",
    "trainer/test_kills.py",
    "viewer/test_page.py",
    "docs/test_examples.py",
]


def pytest_collection_modifyitems(items):
    def place(item):
        name = "/".join(item.path.parts[-2:])
        return SLOWEST.index(name) if name in SLOWEST else len(SLOWEST)

    items.sort(key=place)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from the million objects that the imports create.

    Every training run ends with a full collection, which would otherwise take longer than the run.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Does the same for the modules that a test is the first to import."""
    modules = len(sys.modules)
    try:
        return (yield)
    finally:
        if len(sys.modules) > modules:
            gc.collect()
            gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Gives the folder of a tiny random model, which is built once."""
    from support import tiny

    @functools.cache
    def build(architecture="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return build


@pytest.fixture
def settings_for(models, tmp_path):
    """Settings for a quick run, in which the reward is the share of letters in a reply."""
    from support.runs import quick_settings

    return lambda **changes: quick_settings(models(), tmp_path / "run", **changes)
