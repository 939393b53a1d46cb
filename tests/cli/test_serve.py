"""`ckptsync serve` and `ckptsync push`, as a user runs them."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptsync
from tests.support.engines import Server, Setup, served_logprobs

SETUP = Setup("dense")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('s')}/weights"


@pytest.fixture(scope="module")
def server(zoo, address, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--load_format=dummy", "-tp", "1", "--enable-prompt-tokens-details", "--hf-overrides", '{"x": 1}']
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CKPTSYNC_CPU")
        server = Server.ckptsync(zoo.bf16(SETUP, "A"), address, log, *flags, env={"CUDA_VISIBLE_DEVICES": ""})
    with server:
        with ckptsync.Publisher(address) as publisher:
            server.wait_for(publisher)
        yield server


def test_a_server_on_dummy_weights_is_not_ready_until_its_first_sync(server, address, zoo):
    assert "using the CPU platform" in server.log.read_text()
    assert server.http.get("/v1/models").status_code == 200
    assert server.http.get("/health").status_code == 503
    refusal = server.complete()
    assert refusal.status_code == 503
    assert "no valid weights" in refusal.json()["error"]["message"]

    with ckptsync.Publisher(address) as publisher:
        publisher.publish(zoo.bf16(SETUP, "B"))
    assert server.http.get("/health").status_code == 200
    assert served_logprobs(server.complete()) == zoo.cold(SETUP, "B").logprobs


def test_it_needs_no_dev_mode(server):
    assert "/collective_rpc" not in server.http.get("/openapi.json").json()["paths"]


def test_streams_finish_across_a_sync_and_no_later_request_hits_old_cache(server, address, zoo):
    cold, flowing = zoo.cold(SETUP, "B"), threading.Barrier(4)

    def stream(_):
        chunks = server.stream(max_tokens=300)
        first = next(chunks)
        flowing.wait()
        return [first, *chunks]

    with ckptsync.Publisher(address) as publisher, ThreadPoolExecutor(3) as pool:
        publisher.publish(zoo.bf16(SETUP, "A"), version=7)
        server.complete()
        assert server.complete().json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        streams = pool.map(stream, range(3))
        flowing.wait()
        publisher.publish(zoo.bf16(SETUP, "B"), version=8)
        for chunks in streams:
            assert sum(len(chunk["logprobs"]["tokens"]) for chunk in chunks) == 300
            assert chunks[-1]["finish_reason"] == "length"
            assert [span["version"] for span in chunks[-1]["weight_versions"]] == ["7", "8"]

        # This hits the cache that the streams rebuilt, so it differs from a cold start by rounding only.
        after_streams = served_logprobs(server.complete())[0]
        assert dict(after_streams) == pytest.approx(dict(cold.logprobs[0]), abs=0.05)

        publisher.publish(zoo.bf16(SETUP, "A"), version=9)
        response = server.complete()
        assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert served_logprobs(response) == zoo.cold(SETUP, "A").logprobs


def test_push_sends_a_checkpoint_and_shows_progress(server, address, zoo):
    command = [sys.executable, "-m", "ckptsync", "push", zoo.fp8(SETUP, "B"), "--bind", address, "--version", "41"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("100%") == 2
    assert "1 replica(s) serve version 41" in result.stderr
    response = server.complete()
    assert response.json()["choices"][0]["weight_versions"][0]["version"] == "41"
    assert served_logprobs(response) == zoo.cold(SETUP, "B").logprobs


def test_plain_vllm_serve_does_the_same_with_the_documented_settings(zoo, tmp_path):
    vllm = os.path.join(os.path.dirname(sys.executable), "vllm")
    command = [vllm, "serve", zoo.fp8(SETUP, "A"), "--weight-transfer-config", json.dumps({"backend": "ckptsync"})]
    with ckptsync.Publisher("tcp://127.0.0.1:0", token="secret") as publisher:
        env = {"VLLM_PLUGINS": "ckptsync", "CKPTSYNC_FROM": publisher.address, "CKPTSYNC_TOKEN": "secret"}
        with Server(command, tmp_path / "log", env) as server:
            server.wait_for(publisher)
            assert served_logprobs(server.complete()) == zoo.cold(SETUP, "A").logprobs
            publisher.publish(zoo.bf16(SETUP, "B"))
            assert served_logprobs(server.complete()) == zoo.cold(SETUP, "B").logprobs
