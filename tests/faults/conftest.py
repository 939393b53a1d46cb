import contextlib

import pytest

from tests.support.nursery import Nursery


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery("tests.faults.actors")) as nursery:
        yield nursery


@pytest.fixture
def fork(nursery):
    """Makes processes, which last until the test ends."""
    with contextlib.ExitStack() as stack:

        def fork():
            stack.callback((child := nursery.fork()).kill)
            return child

        yield fork


@pytest.fixture
def folder(tmp_path_factory):
    """Short enough for a socket's path."""
    return tmp_path_factory.mktemp("s")
