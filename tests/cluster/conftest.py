import functools

import pytest

from sapwood.cluster import code
from sapwood.cluster.connection import connected, local_cluster


@pytest.fixture(scope="module")
def address():
    """Of a real Ray cluster on loopback, with 4 CPUs whatever the machine has."""
    with local_cluster(4) as address:
        yield address


@pytest.fixture(scope="module")
def connection(address):
    # The code that is sent to workers includes every test file, which need not be parsed for each run.
    imports = code._imports
    with pytest.MonkeyPatch.context() as patch, connected(address):
        patch.setattr(code, "_imports", functools.cache(lambda *source: set(imports(*source))))
        yield address
