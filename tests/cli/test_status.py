"""`ckptsync status` and the publisher's metrics, against real replicas."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import ckptsync
from ckptsync.cli import app
from tests.support.modules import Served, Stuck, assert_holds, nudged, wait_until, weights


def run(address, *flags):
    return CliRunner().invoke(app, ["status", address, *flags], catch_exceptions=False)


def replicas(address, *flags):
    return json.loads(run(address, "--json", *flags).stdout)["replicas"]


def metrics(publisher):
    (registry := CollectorRegistry()).register(publisher)
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (s.name.removeprefix("ckptsync_publisher_"), *s.labels.values()): s.value for f in families for s in f.samples
    }


@pytest.fixture(params=["auto"])
def rig(request):
    module = Served()
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", encoding=request.param) as publisher,
        ckptsync.attach(module, publisher.address) as replica,
    ):
        report = publisher.publish(weights(0), version=7)
        mirror = replica._agent.engine._receiver._mirror
        yield SimpleNamespace(publisher=publisher, at=publisher.address, module=module, report=report, mirror=mirror)


def test_it_shows_version_lag_timings_and_the_last_error(rig):
    slow = Stuck()
    with ckptsync.attach(slow, rig.at) as replica:
        wait_until(lambda: replica.version == 7)
        with slow.busy():
            for version in (8, 9):
                report = rig.publisher.publish(weights(version), version, min_replicas=1)
            behind, ahead = sorted(replicas(rig.at), key=lambda replica: replica["version"])
            assert (behind["version"], behind["lag"], behind["state"]) == (7, 2, "committing")
            assert (ahead["version"], ahead["lag"], ahead["state"], ahead["error"]) == (9, 0, "idle", None)
            assert ahead["last"]["pause_s"] == report.pause_s < ahead["last"]["total_s"]
            assert metrics(rig.publisher)["replica_lag_versions", behind["name"]] == 2
        wait_until(lambda: [replica["lag"] for replica in replicas(rig.at)] == [0, 0])

    rig.module.gain.data = rig.module.gain.data.clone()
    with pytest.raises(ckptsync.SyncError):
        rig.publisher.publish(weights(10))
    table = run(rig.at).stdout
    assert "Newest version: 9. 1 replica(s) connected." in table
    assert f"{ahead['name']}, last error: Version 10: The pointer check failed" in table
    seen = metrics(rig.publisher)
    assert [seen[name,] for name in ("version", "replicas", "syncs_total", "failures_total")] == [9, 1, 3, 1]
    assert seen["wire_bytes_total",] > rig.report.wire_bytes


@pytest.mark.parametrize("rig", ["auto", "bf16"], indirect=True)
@pytest.mark.parametrize("where", ["live model", "mirror"])
def test_verify_finds_one_flipped_bit_and_the_next_sync_repairs_it(rig, where):
    result = run(rig.at, "--verify")
    assert (result.exit_code, "yes, as 7" in result.stdout) == (0, True)

    number = [piece.name for piece in rig.mirror.layout.slices].index("down.weight")
    live = rig.module.down.weight.data.view(torch.uint8).view(-1)
    (rig.mirror.bytes_of(number) if where == "mirror" else live)[999] ^= 1
    result = run(rig.at, "--verify")
    assert (result.exit_code, f"the {where} differs in down.weight." in result.stdout) == (1, True)
    assert run(rig.at, "--verify").exit_code == 1

    rig.publisher.publish(state := nudged(weights(0)))
    assert_holds(rig.module, state)
    assert [replica["check"] for replica in replicas(rig.at, "--verify")] == [{"version": 8, "problem": None}]


def test_verify_fails_if_a_replica_gives_no_answer_or_there_is_none():
    module = Stuck()
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        assert run(publisher.address, "--verify").exit_code == 1
        with ckptsync.attach(module, publisher.address), module.busy():
            publisher.publish(weights(0), wait=False)
            wait_until(lambda: replicas(publisher.address)[0]["state"] == "committing")
            result = run(publisher.address, "--verify", "--timeout", "0.2")
            assert (result.exit_code, "no answer" in result.stdout) == (1, True)


def test_names_from_peers_stay_plain_text(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: '[red]a\x1b[2J\n"} 1\\:smile:')
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        publisher.publish(weights(0), version="[bold]v")
        table = run(publisher.address).stdout
        [name] = [key[1] for key in metrics(publisher) if key[0] == "replica_lag_versions"]
    assert "\x1b" not in table + name
    assert '[red]a\\x1b[2J "} 1\\:smile:' in table
    assert "[bold]v" in table
    assert name.startswith('[red]a\\x1b[2J\n"} 1\\:smile:')


def test_it_needs_the_token(monkeypatch):
    monkeypatch.setattr(sys.modules["ckptsync.cli.status"], "ANSWER_S", 1)
    with ckptsync.Publisher("tcp://127.0.0.1:0", token="secret") as publisher:
        with pytest.raises(ckptsync.SyncError, match=r"CKPTSYNC_TOKEN.*/v1/ckptsync/status"):
            run(publisher.address)
        monkeypatch.undo()
        monkeypatch.setenv("CKPTSYNC_TOKEN", "secret")
        assert replicas(publisher.address) == []


def test_watch_follows_the_versions_until_ctrl_c(rig):
    command = [sys.executable, "-m", "ckptsync", "status", rig.at, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert json.loads(process.stdout.readline())["version"] == 7
            rig.publisher.publish(weights(1))
            assert any(json.loads(line)["replicas"][0]["version"] == 8 for line in process.stdout)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
