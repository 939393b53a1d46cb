"""A replica answers only from weights that it may believe current."""

import contextlib
import sys

import psutil
import pytest
import torch

import ckptsync
from ckptsync.selftest.engine import ThreadedEngine
from tests.support.engines import Server, Setup, observe, served_logprobs, target_of, use_fork_server
from tests.support.modules import Served, assert_holds, wait_until, weights

SETUP = Setup("dense")
X = torch.ones(256)


def refusal_of(ask):
    try:
        ask()
    except ckptsync.SyncError as error:
        return str(error)
    return None


@contextlib.contextmanager
def published(version):
    """A publisher whose version no newcomer of another layout can get."""
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        with ckptsync.attach(Served(), publisher.address):
            publisher.publish(weights(1), version)
        yield publisher


def test_a_module_answers_while_it_knows_of_no_version():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module := Served(), publisher.address):
        assert refusal_of(lambda: module(X)) is None
        publisher.wait_for(1)
        assert refusal_of(lambda: module(X)) is None


def test_a_module_that_knows_of_a_version_raises_until_it_syncs_whatever_it_hears_later():
    module = Served(dtype=torch.float32)
    with published(13) as publisher, ckptsync.attach(module, publisher.address) as replica:
        wait_until(lambda: refusal_of(lambda: module(X)))
        publisher.close()
        with ckptsync.Publisher(publisher.address) as successor:
            successor.wait_for(1)
            assert "Version 13 has been published" in refusal_of(lambda: module(X))
            successor.publish(weights(2), 1)
        assert (replica.version, refusal_of(lambda: module(X))) == (1, None)
    assert_holds(module, weights(2))


def test_closing_gives_a_module_back():
    module = Served(dtype=torch.float32)
    with published(13) as publisher, ckptsync.attach(module, publisher.address):
        wait_until(lambda: refusal_of(lambda: module(X)))
    assert refusal_of(lambda: module(X)) is None


@pytest.mark.long
@pytest.mark.parametrize("kind", ["LLM", "AsyncLLM"])
def test_an_engine_that_knows_of_a_version_raises_until_it_syncs_or_is_closed(zoo, kind):
    use_fork_server()
    args = ckptsync.vllm_args(zoo.bf16(SETUP, "A"), **SETUP.args)
    with zoo.start(SETUP, "bf16") if kind == "LLM" else contextlib.closing(ThreadedEngine(**args)) as llm:
        with published(13) as publisher:
            with ckptsync.attach(target_of(llm), publisher.address):
                wait_until(lambda: refusal_of(lambda: observe(llm)))
            assert observe(llm).logprobs == zoo.cold(SETUP, "A").logprobs
            with ckptsync.attach(target_of(llm), publisher.address):
                wait_until(lambda: "13 has been published" in (refusal_of(lambda: observe(llm)) or ""))
                publisher.close()
                with ckptsync.Publisher(publisher.address) as successor:
                    successor.publish(zoo.bf16(SETUP, "B"))
                assert observe(llm).logprobs == zoo.cold(SETUP, "B").logprobs


def codes(server):
    checked = server.http.post("/v1/ckptsync/verify")
    return server.http.get("/health").status_code, server.complete().status_code, checked.status_code


@pytest.mark.long
def test_a_server_waits_for_a_publishers_word_and_fails_a_check_when_it_lags(zoo, tmp_path):
    with published(13) as publisher:
        address = publisher.address
    flags = ["--worker-extension-cls", SETUP.args["worker_extension_cls"]]
    flags += ["--enable-sleep-mode"]
    with Server.ckptsync(zoo.bf16(SETUP, "A"), address, tmp_path / "log", *flags, env=DEV_MODE) as server:
        server.wait_until_up()
        for route, asleep in [("/sleep", True), ("/wake_up", False)]:
            server.http.post(route).raise_for_status()
            assert server.http.get("/is_sleeping").json()["is_sleeping"] is asleep
        assert codes(server) == (503, 503, 409)
        for text in (server.http.get("/health").text, server.log.read_text()):
            assert "Start the trainer without waiting for /health" in text
            assert "--serve-startup-weights" in text

        with ckptsync.Publisher(address) as publisher:
            publisher.wait_for(1)
            assert served_logprobs(server.complete()) == zoo.cold(SETUP, "A").logprobs
            publisher.publish(zoo.bf16(SETUP, "B"), 1)
            assert codes(server) == (200, 200, 200)

            server.http.post("/collective_rpc", json={"method": "plant", "args": ["raise"]}).raise_for_status()
            publisher.publish(zoo.bf16(SETUP, "A"), 2, min_replicas=0)
            wait_until(lambda: server.status()["last_error"] and server.status()["newest"] == 2)
        assert codes(server) == (200, 200, 409)
        check = server.http.post("/v1/ckptsync/verify").json()
        assert check == {"version": 1, "problem": "It serves version 1, but the newest is 2."}


DEV_MODE = {"VLLM_SERVER_DEV_MODE": "1"}  # to plant a fault


@pytest.mark.long
def test_the_flag_serves_start_up_weights_only_until_a_version_is_known(zoo, tmp_path):
    address = f"ipc://{tmp_path}/s"
    with Server.ckptsync(zoo.bf16(SETUP, "A"), address, tmp_path / "log", "--serve-startup-weights") as server:
        server.wait_until_up()
        assert served_logprobs(server.complete()) == zoo.cold(SETUP, "A").logprobs
        front = psutil.Process(server.process.pid)
        front.suspend()
        with ckptsync.Publisher(address) as publisher:
            try:
                with ckptsync.attach(Served(), address):
                    publisher.publish(weights(1), 13, min_replicas=1)
            finally:
                front.resume()
            wait_until(lambda: server.status()["newest"] == 13)
            assert codes(server) == (503, 503, 409)


@pytest.mark.long
def test_a_server_that_would_never_follow_its_address_does_not_start(zoo, tmp_path):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", zoo.fp8(SETUP, "A")]
    command += ["--weight-transfer-config", '{"backend": "ckptsync"}']
    with Server(command, tmp_path / "log", {"CKPTSYNC_FROM": f"ipc://{tmp_path}/s"}) as server:
        assert server.process.wait(300) != 0
    assert "Add ckptsync to VLLM_PLUGINS" in server.log.read_text()


def test_a_replica_logs_a_refusal_that_the_publisher_made(caplog):
    with published(13) as publisher, ckptsync.attach(Served(), publisher.address, scale="ue8m0"):
        wait_until(lambda: "The publisher reports a refusal. Version 13: Its format or model is new" in caplog.text)
