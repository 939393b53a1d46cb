"""`ckptsync serve` and `ckptsync push`, as a user runs them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import ckptsync
from ckptsync.cli import app
from ckptsync.cli.serve import _split_flags
from tests.support.engines import Server, Setup, served_logprobs
from tests.support.modules import wait_until
from tests.support.nursery import freeze

SETUP = Setup("dense")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('s')}/weights"


@pytest.fixture(scope="module")
def server(zoo, address, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--load_format=dummy", "-tp", "1", "--enable-prompt-tokens-details", "--hf-overrides", '{"x": 1}']
    env = {"CUDA_VISIBLE_DEVICES": "", "VLLM_LOGGING_LEVEL": "INFO"}  # vLLM's default level
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CKPTSYNC_CPU")
        server = Server.ckptsync(zoo.bf16(SETUP, "A"), address, log, *flags, env=env)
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
    assert server.status()["refusal"] == refusal.json()["error"]["message"]
    check = server.http.post("/v1/ckptsync/verify")
    assert (check.status_code, check.json()) == (409, {"version": None, "problem": server.status()["refusal"]})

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


def test_a_server_shows_its_syncs_in_vllms_metrics_and_proves_what_it_holds(server, address, zoo):
    def scrape():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return Counter({(s.name, *s.labels.values()): s.value for family in families for s in family.samples})

    with ckptsync.Publisher(address) as publisher:
        publisher.publish(zoo.bf16(SETUP, "A"))
        before = scrape()
        report = publisher.publish(zoo.bf16(SETUP, "A+"), version=77)
        after = scrape()
        assert any(name.startswith("vllm:") for name, *_ in after)
        assert after["ckptsync_version",] == 77
        assert (after - before)["ckptsync_commits_total", "patch"] == 1
        assert (after - before)["ckptsync_pause_seconds_sum",] == pytest.approx(report.pause_s)
        result = CliRunner().invoke(app, ["status", address, "--verify"])
        assert (result.exit_code, "yes, as 77" in result.stdout) == (0, True)
    assert server.http.post("/v1/ckptsync/verify").json() == {"version": 77, "problem": None}


def test_a_server_can_be_debugged_with_its_trainer_gone(server, address, zoo):
    def samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name.startswith("ckptsync")]

    wait_until(lambda: not server.status()["connected"])
    start = len(server.log.read_text())
    with ckptsync.Publisher(address) as publisher:
        publisher.publish(zoo.bf16(SETUP, "A"), "first")
        publisher.publish(zoo.bf16(SETUP, "B"), 'step "2"')
        with pytest.raises(ckptsync.SyncError, match="k_scale"):
            publisher.publish({"model.layers.0.self_attn.v_scale": torch.tensor(0.5)}, "bad", partial=True)
        assert server.status()["connected"]
        result = CliRunner().invoke(app, ["status", address, "--json"])
        assert f"127.0.0.1:{server.http.base_url.port}" in json.loads(result.stdout)["replicas"][0]["name"]
    wait_until(lambda: not server.status()["connected"])

    assert served_logprobs(server.complete()) == zoo.cold(SETUP, "B").logprobs
    engine = psutil.Process(server.process.pid).children()
    freeze(*engine)
    try:
        status, shown = server.status(), samples()
    finally:
        for process in engine:
            process.resume()
    assert (status["version"], status["newest"], status["refusal"]) == ('step "2"', 'step "2"', None)
    assert "k_scale" in status["last_error"]
    [info] = [sample.labels for sample in shown if sample.name == "ckptsync_info"]
    assert info == {"version": 'step "2"', "newest": 'step "2"', "last_error": status["last_error"][:256]}
    values = {sample.name: sample.value for sample in shown}
    assert (values["ckptsync_connected"], values["ckptsync_serving"]) == (0, 1)
    wait_until(lambda: "Lost the publisher" in server.log.read_text()[start:].partition("Found")[2])
    lines = ["Found the publisher", "Committed version 'first'", "Committed version 'step", "'bad' was not committed"]
    assert re.search(".*".join(lines), server.log.read_text()[start:], re.S)


@pytest.mark.long
def test_plain_vllm_serve_does_the_same_with_the_documented_settings(zoo, tmp_path):
    vllm = os.path.join(os.path.dirname(sys.executable), "vllm")
    command = [vllm, "serve", zoo.fp8(SETUP, "A"), "--weight-transfer-config", json.dumps({"backend": "ckptsync"})]
    with ckptsync.Publisher("tcp://127.0.0.1:0", token="secret") as publisher:
        env = {"VLLM_PLUGINS": "ckptsync", "CKPTSYNC_FROM": publisher.address, "CKPTSYNC_TOKEN": "secret"}
        with Server([*command, "--api-key", "key"], tmp_path / "log", env) as server:
            server.wait_for(publisher)
            assert server.http.post("/v1/ckptsync/verify").status_code == 401
            server.http.headers["Authorization"] = "Bearer key"
            assert server.http.post("/v1/ckptsync/verify").status_code == 200
            assert served_logprobs(server.complete()) == zoo.cold(SETUP, "A").logprobs
            publisher.publish(zoo.bf16(SETUP, "B"))
            assert served_logprobs(server.complete()) == zoo.cold(SETUP, "B").logprobs


def test_the_blocks_are_checked_against_the_parallelism_on_the_command_line(zoo):
    def block(*flags):
        known, others = _split_flags([*flags, "-dpl", "4"])
        assert others == ["-dpl", "4"]
        args = ckptsync.vllm_args(zoo.bf16(Setup("narrow"), "A"), **known)
        return args["hf_overrides"]["quantization_config"]["weight_block_size"]

    with pytest.raises(ckptsync.SyncError, match=r"48 rows on each of 8 ranks.*--enable-expert-parallel"):
        block("--data_parallel_size=8")
    assert block("-dp", "8", "-ep") == [128, 128]


def ask_each_api_server(server, ask):
    """The kernel deals connections out among the API servers, so this asks on new ones until both have answered."""
    answers, deadline = {}, time.monotonic() + 120
    while len(answers) < 2:
        assert time.monotonic() < deadline, "Only one API server answers."
        with httpx.Client(base_url=server.http.base_url, timeout=120, trust_env=False) as client:
            process = client.get("/process").raise_for_status().text
            if process not in answers:
                answers[process] = ask(client)
    return list(answers.values())


@pytest.mark.long
def test_every_api_server_of_a_data_parallel_replica_knows_whether_it_serves(zoo, tmp_path):
    setup = Setup("moe", dp=2, ep=True, relayout=True)
    cold = zoo.cold(setup, "B").logprobs
    flags = ["--data-parallel-size", "2", "--enable-expert-parallel", "--load-format", "dummy"]
    flags += ["--worker-cls", setup.args["worker_cls"], "--worker-extension-cls", setup.args["worker_extension_cls"]]
    flags += ["--middleware", "tests.support.process_route.process_route", "--no-enable-prefix-caching"]

    def statuses(client):
        return client.get("/health").status_code, client.post("/v1/completions", json=server.request()).status_code

    def versions(client):
        families = text_string_to_metric_families(client.get("/metrics").text)
        shown = [s.labels["version"] for family in families for s in family.samples if s.name == "ckptsync_info"]
        return client.get("/v1/ckptsync/status").json()["version"], shown

    def logprobs(client):
        headers = [{"X-data-parallel-rank": engine} for engine in "01"]
        responses = [client.post("/v1/completions", json=server.request(), headers=each) for each in headers]
        return [step for response in responses for step in served_logprobs(response)]

    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        env = {"VLLM_SERVER_DEV_MODE": "1"}  # to plant a fault
        with Server.ckptsync(zoo.bf16(setup, "A"), publisher.address, tmp_path / "log", *flags, env=env) as server:
            server.wait_for(publisher)
            assert ask_each_api_server(server, statuses) == [(503, 503)] * 2
            assert publisher.publish(zoo.bf16(setup, "A")).replicas == 1
            assert ask_each_api_server(server, statuses) == [(200, 200)] * 2
            assert ask_each_api_server(server, versions) == [(1, ["1"])] * 2

            # The commit, the return to version 1, and the undo of each.
            server.http.post("/collective_rpc", json={"method": "plant", "args": ["raise", 1, 4]}).raise_for_status()
            with pytest.raises(ckptsync.SyncError, match=r"Rank 1: .* serves nothing"):
                publisher.publish(zoo.bf16(setup, "B"))
            assert ask_each_api_server(server, statuses) == [(503, 503)] * 2

            for _ in range(2):  # the first may overtake the return to version 1, and meet the fault in its place
                with contextlib.suppress(ckptsync.SyncError):
                    publisher.publish(zoo.bf16(setup, "B"))
            assert ask_each_api_server(server, logprobs) == [cold] * 2
