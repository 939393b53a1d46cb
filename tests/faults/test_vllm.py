"""A real engine whose processes freeze or die in a commit, and a real server that gets a token, Ctrl-C or kill -9."""

import secrets

import psutil
import pytest

import ckptsync
from tests.support.engines import Server, Setup, assert_same, observe, served_logprobs
from tests.support.leftovers import interrupt
from tests.support.modules import wait_until
from tests.support.nursery import freeze

pytestmark = pytest.mark.long


def strike_before(replica, step, fault):
    engine = replica._agent.engine

    def struck(name, *args):
        if name == step:
            del engine.step
            fault()
            return engine.step(name, *args)
        return type(engine).step(engine, name, *args)

    engine.step = struck


def test_a_frozen_worker_is_reported_and_recovers_and_a_dead_core_ends_every_wait(zoo):
    setup = Setup("dense", tp=2, fp8_kv=True)
    cold = {version: zoo.cold(setup, version) for version in "AB"}
    with zoo.start(setup, "bf16") as llm, ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        [core] = [psutil.Process(p.pid) for p in llm.llm_engine.engine_core.resources.engine_manager.processes]
        workers = core.children()
        replica = ckptsync.attach(llm, publisher.address)
        calls = replica._agent.engine._core._calls

        def freeze_worker():
            calls._answer_s = 1.0
            freeze(workers[-1])

        for step in ("prepare", "write", "accept"):
            publisher.publish(zoo.bf16(setup, "A"), "A")
            strike_before(replica, step, freeze_worker)
            try:
                with pytest.raises(ckptsync.SyncError, match=r"no answer in 1 s.* frozen"):
                    publisher.publish(zoo.bf16(setup, "B"), "B")
                with pytest.raises(ckptsync.SyncError, match="no valid weights"):
                    observe(llm)
            finally:
                calls._answer_s = 300.0
                workers[-1].resume()
            # B was withdrawn, so even a replica that has finished it is brought back.
            wait_until(lambda: [member.version for member in publisher._loop.coordinator.present] == ["A"])
            assert (replica.version, llm.get_weight_version()) == ("A", "A")
            assert_same(observe(llm), cold["A"])
        publisher.publish(zoo.bf16(setup, "B"), "B")
        assert_same(observe(llm), cold["B"])

        strike_before(replica, "write", lambda: freeze(core))
        pending = publisher.publish(zoo.bf16(setup, "A"), "A", wait=False)
        try:
            wait_until(lambda: core.status() == psutil.STATUS_STOPPED and llm.llm_engine.engine_core.utility_results)
        finally:
            core.kill()
        with pytest.raises(ckptsync.SyncError, match="core has died"):
            pending.result(60)
        replica.close()
        for worker in psutil.wait_procs(workers, 10)[1]:
            worker.kill()


def test_a_server_shows_its_token_nowhere_and_ctrl_c_leaves_nothing(zoo, tmp_path, folder):
    setup, token = Setup("dense"), secrets.token_hex(16)
    env = dict(
        CKPTSYNC_TOKEN=token, VLLM_LOGGING_LEVEL="DEBUG", VLLM_SERVER_DEV_MODE="1", VLLM_RPC_BASE_PATH=str(folder)
    )
    flags = ["--worker-extension-cls", setup.args["worker_extension_cls"]]
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", token=token) as publisher,
        Server.ckptsync(zoo.bf16(setup, "A"), publisher.address, tmp_path / "log", *flags, env=env) as server,
    ):
        server.wait_for(publisher)
        server.http.post("/collective_rpc", json={"method": "plant", "args": ["raise"]}).raise_for_status()
        with pytest.raises(ckptsync.SyncError, match="planted fault") as failure:
            publisher.publish(zoo.bf16(setup, "B"))
        # vLLM's own report of a call that fails with the token among its arguments.
        call = {"method": "ckptsync_no_such_step", "args": ["connect", publisher.address, token]}
        assert server.http.post("/collective_rpc", json=call).is_error
        publisher.publish(zoo.bf16(setup, "B"))
        assert served_logprobs(server.complete()) == zoo.cold(setup, "B").logprobs

        family = [parent := psutil.Process(server.process.pid), *parent.children(recursive=True)]
        shown = [str(failure.value), *(" ".join(member.cmdline()) for member in family)]
        shown += [server.http.get(route).text for route in ("/metrics", "/server_info")]
        # vLLM never removes the sockets between its own processes, with or without ckptsync.
        assert [left for left in interrupt(server.process) if not str(left).startswith(str(folder))] == []
    log = server.log.read_text()
    assert all(mark in log for mark in ("DEBUG", "planted fault", "Invocation of collective_rpc method failed"))
    assert not any(token in text for text in (*shown, log))


def test_a_killed_server_takes_its_engine_with_it(zoo, tmp_path):
    with Server.ckptsync(zoo.bf16(Setup("dense"), "A"), f"ipc://{tmp_path}/w", tmp_path / "log") as server:
        server.wait_until_up()
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert any("EngineCore" in child.name() for child in children)
        server.process.kill()
        assert psutil.wait_procs(children, timeout=120)[1] == []
