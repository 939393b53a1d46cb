"""What a store costs, by counting."""

import pytest
import torch

import ckptsync
from benchmarks.stored import Reader, bytes_read, chain_at, counted, sharded
from benchmarks.workload import module_of, quantized, served_module
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.workload import STEP, Pair
from ckptsync.source.ignore import Ignore
from ckptsync.source.like import like_of
from ckptsync.store import fold, packer
from tests.support.modules import as_bytes, wait_until

STEPS = 6


class Run:
    """Standard steps of a decoder of 24 MB."""

    def __init__(self, folder):
        self.folder, self.address, model = folder, f"file://{folder}", RandomQwen3(22, "float")
        pair, like, self.checkpoints = Pair(model.shapes), module_of(model.empty_checkpoint()), []
        with ckptsync.Publisher(self.address, like=like) as publisher:
            for step in range(STEPS + 1):
                pair.step(step * STEP)
                publisher.publish(pair.versions[1], step)
                self.checkpoints.append(model.quantize(pair.versions[1], model.empty_checkpoint()))
        self.layout = like_of(like, Ignore()).layout
        self.records = list(map(chain_at(self.address).record, range(STEPS + 1)))
        self.anchor_bytes = sum(file.stat().st_size for file in folder.glob("anchors/*/*.safetensors"))

    def reader(self, rank=0, size=1, holding=None):
        checkpoint = None if holding is None else self.checkpoints[holding]
        return Reader(self.address, sharded(self.layout, rank, size), checkpoint=checkpoint)

    def whole_tiles_in(self, requests):
        """Those for an anchor's files, or for the packs that stay beside them."""
        first = f"data/{self.records[0].manifest.stamp}/"
        ranges = [request for request in requests if request.verb == "ranges"]
        return [request for request in ranges if request.path.startswith(("anchors/", first))]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("costs") / "run")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_of_two_reads_at_most_three_fifths_of_an_anchor(run, rank):
    reader = run.reader(rank, 2)
    with counted() as requests:
        reader.load(run.records[0])
    assert reader.differing(run.checkpoints[0]) == []
    assert 0.5 * run.anchor_bytes <= bytes_read(requests) <= 0.6 * run.anchor_bytes


def test_a_hundred_such_steps_would_take_at_most_one_and_a_half_checkpoints(run):
    stored = sum(file.stat().st_size for file in run.folder.rglob("*") if file.is_file())
    step = max(record.manifest.written for record in run.records[1:])
    assert stored + (100 - STEPS) * step <= 1.5 * run.anchor_bytes


@pytest.mark.parametrize("holding", [0, 2, STEPS])
def test_a_start_up_checkpoint_that_is_a_version_of_the_chain_is_not_downloaded(run, holding):
    reader = run.reader(holding=holding)
    with counted() as requests:
        reader.load(run.records[STEPS])
    assert reader.differing(run.checkpoints[STEPS]) == []
    assert run.whole_tiles_in(requests) == []
    assert len({request.path for request in requests if request.verb == "ranges"}) == STEPS - holding


def test_only_the_tile_that_differs_in_a_start_up_checkpoint_is_downloaded(run):
    reader = run.reader(holding=0)
    reader.mirror.data[0] ^= 1
    reader.mirror.trust()
    with counted() as requests:
        reader.load(run.records[0])
    assert reader.differing(run.checkpoints[0]) == []
    [request] = run.whole_tiles_in(requests)
    assert request.nbytes <= reader.mirror.layout.slices[0].nbytes


def test_a_chain_is_read_once_and_committed_once(run, monkeypatch):
    module, commits = module_of({name: torch.zeros_like(t) for name, t in run.checkpoints[0].items()}), []
    monkeypatch.setattr("ckptsync.engines.module.ModuleEngine.pause", lambda *_: commits.append(1) or 0.0)
    with counted() as requests, ckptsync.attach(module, run.address) as replica:
        wait_until(lambda: replica.version == STEPS)
    assert as_bytes(module.state_dict()) == as_bytes(run.checkpoints[STEPS])
    assert len(commits) == 1
    assert bytes_read(requests) < 1.05 * run.anchor_bytes


@pytest.mark.parametrize("size", [1, 2, 3, 16])  # the last two straddle tiles
def test_a_steady_step_is_a_patch_that_reads_only_frames_and_copies_no_tile(run, size, monkeypatch):
    reader = run.reader(size - 1, size)
    reader.load(run.records[0])
    monkeypatch.setattr(fold, "_fold", None)
    for step in (1, 2, 3):
        before = reader.mirror.data.copy()
        with counted() as requests:
            reader.stage(run.records[step])
        rewritten, positions = reader.mirror.staged
        assert (len(rewritten), sum(map(len, positions))) == (0, (before != reader.mirror.data).sum())
        assert [request.verb for request in requests] == ["get", "get", "ranges"]
        reader.mirror.accept()
        assert reader.differing(run.checkpoints[step]) == []


def test_a_refused_commit_costs_straddled_tiles_no_download_and_no_reload(run):
    reader = run.reader(1, 3)
    reader.load(run.records[1])
    reader.stage(run.records[2])
    reader.mirror.roll_back()
    with counted() as requests:
        reader.stage(run.records[3])
    assert (run.whole_tiles_in(requests), len(reader.mirror.staged[0])) == ([], 0)
    assert reader.differing(run.checkpoints[3]) == []


def requests_of_a_step(folder, count):
    """The writer's and those of a worker at TP=2, for the same 5 MB."""
    shape = (256, 128 * 160 // count)
    pair = Pair({f"layers.{i}.{('up', 'down')[i % 2]}_proj.weight": shape for i in range(count)})
    pair.step(STEP)
    like, address = served_module(pair.versions[0]), f"file://{folder}/{count}"
    reader = Reader(address, sharded(like_of(like, Ignore()).layout, 1, 2))
    with counted() as written, ckptsync.Publisher(address, like=like) as publisher:
        publisher.publish(pair.versions[0])
        wait_until(lambda: any(request.verb == "delete" for request in written))  # the anchor's last act
        reader.load(reader.chain.record(0))
        written.clear()
        publisher.publish(pair.versions[1])
        written = [request for request in written if request.verb != "delete"]
    record = reader.chain.record(1)
    with counted() as read:
        reader.load(record)
    assert reader.differing(dict(quantized(pair.versions[1]))) == []
    return len(written), len(read)


def test_ten_times_the_tensors_take_no_more_requests_in_a_step(tmp_path):
    few, many = requests_of_a_step(tmp_path, 16), requests_of_a_step(tmp_path, 160)
    assert few == many
    assert max(many) <= 4


def test_a_share_of_many_packs_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "FRAME_PACK_BYTES", 1)
    monkeypatch.setattr(packer, "PACK_BYTES", 1)
    pair, address = Pair({f"layers.{i}.weight": (128, 128) for i in range(20)}), f"file://{tmp_path}/run"
    pair.step(10 * STEP)
    like, token = served_module(pair.versions[0]), "0123456789abcdef" * 4
    with ckptsync.Publisher(address, like=like, token=token) as publisher:
        for version in pair.versions:
            publisher.publish(version)
    reader = Reader(address, like_of(like, Ignore()).layout, token)
    with counted() as requests:
        reader.load(reader.chain.newest())
    assert reader.differing(dict(quantized(pair.versions[1]))) == []
    assert len({request.path for request in requests if request.path.endswith(".pack")}) >= 20
