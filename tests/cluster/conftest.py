import functools

import pytest

from sapwood.cluster import code
from sapwood.cluster.connection import connected, local_cluster


@pytest.fixture(scope="module")
def address():
    """The address of a real Ray cluster on loopback, which has 4 CPUs on any machine."""
    with local_cluster(4) as address:
        yield address


@pytest.fixture(scope="module")
def connection(address):
    """Connects the test process to that cluster, and yields its address."""
    # The code that is sent to workers includes every test file, so each is parsed only once.
    imported_names = code._imported_names
    with pytest.MonkeyPatch.context() as patch, connected(address):
        patch.setattr(code, "_imported_names", functools.cache(lambda *source: set(imported_names(*source))))
        yield address
