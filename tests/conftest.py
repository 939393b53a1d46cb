"""Keeps every engine on this machine, and quiet."""

import contextlib
import importlib.util
import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytest.register_assert_rewrite("tests.support")

# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # triples an engine's start-up
os.environ.update(
    CKPTSYNC_CPU="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_LOGGING_LEVEL="WARNING",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
    GOMP_SPINCOUNT="5000",  # several processes share few cores, so none may spin for long
    HF_HUB_DISABLE_TELEMETRY="1",
    # Without these, a stray s3:// address would ask the machine's metadata service for credentials.
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="nobody",
    AWS_SECRET_ACCESS_KEY="nothing",
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),  # workers import tests.support
)

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_child_for_all_questions_to_vllm():
    from ckptsync.checkpoint.inquiry import keeping_child

    with keeping_child():
        yield


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.engines import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def nursery():
    from tests.support.nursery import Nursery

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


@pytest.fixture(scope="session")
def s3_server():
    from benchmarks import s3_server

    if not s3_server.program():
        pytest.skip(s3_server.ABSENT)
    with s3_server.s3_server() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The server, with this process and its children set up to write there."""
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    """The address of an empty store, of each kind."""
    return request.getfixturevalue("s3").new_address() if request.param == "s3" else f"file://{tmp_path}/run"
