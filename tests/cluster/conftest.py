import pytest

from sapwood.cluster.connection import connected, local_cluster


@pytest.fixture(scope="module")
def address():
    """Of a real Ray cluster on loopback, with 4 CPUs whatever the machine has."""
    with local_cluster(4) as address:
        yield address


@pytest.fixture(scope="module")
def connection(address):
    with connected(address):
        yield address
