"""What opening a store refuses, and who may read what it makes."""

import os
import stat
import sys

import pytest

import ckptsync
from benchmarks.ports import free_port
from ckptsync.store import bucket
from tests.support import store_faults as faults
from tests.support.store_faults import TOKEN, Striped, open_publisher, step, write


def modes_of_folders(root):
    return {str(path.relative_to(root)): stat.S_IMODE(path.stat().st_mode) for path in [root, *root.glob("**/")]}


@pytest.fixture
def open_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(("setting", "mode"), [("", 0o700), ("2750", 0o2750)])
def test_a_stores_folders_are_private_unless_the_user_says_otherwise(
    run, tmp_path, monkeypatch, open_umask, setting, mode
):
    monkeypatch.setenv("CKPTSYNC_FOLDER_MODE", setting)
    with open_publisher(run) as publisher, ckptsync.attach(Striped(), run):
        publisher.publish(step(1), min_replicas=1, timeout=60)
    modes = modes_of_folders(tmp_path / "run")
    assert {"replicas", "anchors/0000000000"} < modes.keys()
    assert set(modes.values()) == {mode}


def test_folders_that_were_there_keep_their_mode_and_show_no_weights(run, tmp_path, open_umask):
    for name in ("data", "anchors"):
        (tmp_path / "run" / name).mkdir(parents=True)
    write(run, 1, 2)
    modes = modes_of_folders(tmp_path / "run")
    shown = {name for name, mode in modes.items() if mode != 0o700}
    assert {name: modes[name] for name in shown} == {".": 0o755, "data": 0o755, "anchors": 0o755}
    readable = [path for path in faults.objects(run) if (os.path.dirname(path) or ".") in shown]
    assert readable == ["anchors/0000000000.json", "ckptsync.json"]


def test_a_replica_does_not_make_the_folder(run, tmp_path):
    with ckptsync.attach(Striped(), run) as replica:
        faults.wait_until(lambda: replica._agent.workers)
        with pytest.raises(ckptsync.SyncError, match="is not a store"):
            faults.versions(run)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["with space", "100%25", "a#b?c", "größe"])
def test_a_folder_may_have_any_printable_name(tmp_path, name):
    write(address := f"file://{tmp_path}/new/{name}", 1)
    assert os.listdir(tmp_path / "new") == [name.replace("%25", "%")]
    assert faults.assert_all_export(address) == [1]


def test_a_child_that_was_forked_after_a_store_was_used_is_refused_and_does_not_hang(run, fork_writer):
    refusals = fork_writer().call(faults.open_in_a_forked_child, run)
    assert len(refusals) == 2
    assert all("forked from one that had used a store" in text and "spawn" in text for text in refusals)


def test_without_obstore_the_extra_is_named(run, monkeypatch):
    for name in ("obstore", "obstore.exceptions", "obstore.store"):
        monkeypatch.setitem(sys.modules, name, None)
    for opening in (lambda: open_publisher(run), lambda: ckptsync.attach(Striped(), run)):
        with pytest.raises(ckptsync.SyncError, match=r"needs obstore\. .* pip install .*'\.\[store]'"):
            opening()


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("file://", {}, "must name a folder"),
        ("file:///a\0b", {}, "must name a folder"),
        ("s3://", {}, "must be like s3://BUCKET/PREFIX"),
        ("s3://bucket/../other", {}, "must be like"),
        ("s3://bucket//run", {}, "must be like"),
        ("s3://bucket/run?endpoint=x", {}, "must be like"),
        ("s3://key:hunter2@bucket/run", {}, "Credentials and the endpoint come from the environment"),
        ("S3://bucket/run", {}, "For a store, write file://FOLDER"),
        ("{folder}", {}, "For a store, write file://FOLDER"),
        ("{run}", {"store": "{run}"}, "is a store already"),
        ("tcp://127.0.0.1:0", {"store": "{folder}"}, "is not a store. Write file://"),
        ("tcp://127.0.0.1:0", {"store": 7}, "is not a store"),
        ("tcp://127.0.0.1:0", {"retain": 3}, "are for a store"),
        ("tcp://127.0.0.1:0", {"store": "{run}", "token": "short"}, "under 16 characters"),
        ("{run}", {"token": "short"}, "under 16 characters"),
        ("{run}", {"encoding": "bf16"}, "cannot take encoding"),
        ("{run}", {"like": 7}, "like must be"),
        ("{run}", {"like": "{folder}"}, "is not a folder"),
        *(("{run}", {"retain": retain}, "retain must be a number") for retain in (0, -1, True, 2.0, "2")),
    ],
)
def test_a_bad_address_or_argument_is_refused_and_nothing_is_made(run, tmp_path, address, options, message):
    def filled(value):
        return value.format(run=run, folder=tmp_path / "run") if isinstance(value, str) else value

    with pytest.raises(ckptsync.SyncError, match=message) as refused:
        ckptsync.Publisher(filled(address), **{name: filled(value) for name, value in options.items()})
    assert isinstance(refused.value, ValueError)
    assert "hunter2" not in str(refused.value)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("mode", ["rwx", "600", "7777"])
def test_a_bad_folder_mode_is_refused(run, monkeypatch, mode):
    monkeypatch.setenv("CKPTSYNC_FOLDER_MODE", mode)
    with pytest.raises(ckptsync.SyncError, match="must be an octal mode"):
        open_publisher(run)


def test_a_source_that_does_not_say_its_format_is_refused_and_the_cure_is_like(run):
    with ckptsync.Publisher(run) as publisher, pytest.raises(ckptsync.SyncError, match=r"like=.*Nothing was stored"):
        publisher.publish(step(1))
    assert faults.labels(run) == []


@pytest.mark.parametrize("below", ["", "/below"])
def test_a_file_in_the_place_of_the_folder_is_named_and_left_alone(run, tmp_path, below):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(ckptsync.SyncError, match=f"Cannot (read|write) {run}.* Check the folder"):
        open_publisher(run + below)
    assert (tmp_path / "run").read_text() == "mine"


@pytest.mark.parametrize("fault", ["may only read", "wrong secret", "no server"])
def test_a_bucket_that_cannot_be_written_is_refused_at_once_and_no_secret_is_shown(s3, monkeypatch, fault):
    monkeypatch.setattr(bucket, "RETRY_S", 0.1)
    changes = {
        "may only read": s3.environment("reader"),
        "wrong secret": {"AWS_SECRET_ACCESS_KEY": "another-secret"},
        "no server": {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"},
    }
    for name, value in changes[fault].items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ckptsync.SyncError, match=r"(?s)Cannot (read|write) s3://.*your credentials") as refused:
        open_publisher(s3.new_address(), token=TOKEN)
    assert "-secret" not in str(refused.value)
    assert TOKEN not in str(refused.value)
