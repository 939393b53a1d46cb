"""Seeded histories, read in any order by workers of any layout, with interruptions, refusals and flipped bits."""

import contextlib
import itertools
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import ckptsync
from benchmarks.stored import Reader, chain_at, sharded
from benchmarks.workload import module_of
from ckptsync.engines import live_module
from ckptsync.errors import DamageError, ReplicaError
from ckptsync.formats import reference
from ckptsync.formats.scheme import Scheme
from ckptsync.replica import loader
from ckptsync.source import catalog
from ckptsync.source.ignore import Ignore
from ckptsync.source.like import like_of
from ckptsync.store import fold, spans, writer
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, index

BLOCK = (32, 32)
TOKEN = "0123456789abcdef" * 4
WEIGHTS = {
    "a.up_proj.weight": (512, 96),
    "a.down_proj.weight": (96, 512),
    "b.up_proj.weight": (200, 70),  # ragged
    "b.down_proj.weight": (64, 768),
    "experts.gate_proj.weight": (3, 128, 64),
    "experts.w2.weight": (3, 64, 128),
}
PLAIN = {
    "embed.weight": ((208, 48), torch.bfloat16),
    "c.o_proj.weight": ((24, 64), torch.bfloat16),
    "conv.weight": ((4, 6, 16), torch.float32),
    "norm.weight": ((97,), torch.bfloat16),
    "norm.gain": ((), torch.float32),
}
TIED = "head.weight"
STEPS = ("sparse",) * 8 + ("dense", "new", "partial", "partial", "unchanged", "back", "recut", "recut", "restart")


def checkpoint_of(state):
    found = {name: state[name].to(dtype) for name, (_, dtype) in PLAIN.items()}
    for name in WEIGHTS:
        found[name], found[f"{name}_scale_inv"] = reference.quantize(state[name], Scheme(BLOCK))
    return found | {TIED: found["embed.weight"]}


def like_module(checkpoint):
    module = module_of(checkpoint)
    module.head.weight = module.embed.weight
    return module


@contextlib.contextmanager
def guest(address, layout, checkpoint, token):
    """A replica whose slices have other edges, which makes the trainer cut its tiles anew."""
    state = {piece.name: checkpoint[piece.name][index(piece.box)].clone() for piece in layout.slices}
    with mock.patch.object(live_module, "module_layout", return_value=(layout, state)):
        replica = ckptsync.attach(module_of(state), address, token=token)
    with replica:
        yield


class History:
    def __init__(self, address, seed, length):
        self.address, self.token, self.checkpoints = address, TOKEN if seed % 2 else None, []
        self._random, self._noise = random.Random(seed), torch.Generator().manual_seed(seed)
        shapes = WEIGHTS | {name: shape for name, (shape, _) in PLAIN.items()}
        self._states = [self._moved({name: torch.zeros(shape) for name, shape in shapes.items()}, 0.02)]
        self._like = like_module(checkpoint_of(self._states[0]))
        self.layout = like_of(self._like, Ignore()).layout
        steps = iter([step for _ in range(length) for step in self._random.sample(STEPS, len(STEPS))])
        while self._run(steps):
            pass
        self.records = list(map((chain := chain_at(address, self.token)).record, chain.numbers()))
        assert len(self.records) == len(self.checkpoints)

    def _moved(self, state, by):
        return {name: t + by * torch.randn(t.shape, generator=self._noise) for name, t in state.items()}

    def _run(self, steps):
        """Returns whether another publisher should go on."""
        options = {"store": self.address, "like": self._like, "token": self.token}
        with ckptsync.Publisher("tcp://127.0.0.1:0", **options) as publisher, contextlib.ExitStack() as guests:
            count = 0
            for step in itertools.chain(["sparse"], steps):
                state = self._states[-1]
                if step == "restart":
                    return True
                if step == "recut":
                    size = self._random.choice([3, 5, 16])
                    layout = sharded(self.layout, self._random.randrange(size), size)
                    layout = Layout(layout.slices, self.layout.aliases)
                    guests.enter_context(guest(publisher.address, layout, self.checkpoints[-1], self.token))
                    publisher.wait_for(count := count + 1, 60)
                if step == "partial":
                    source = self._moved({name: state[name] for name in self._random.sample(sorted(state), 3)}, 2e-6)
                elif step == "back":
                    source = self._states[-2]
                else:
                    source = self._moved(state, {"dense": 1e-4, "new": 0.02, "unchanged": 0}.get(step, 2e-6))
                publisher.publish(source, partial=step == "partial", min_replicas=count, timeout=60)
                self._states.append(state | source)
                self.checkpoints.append(checkpoint_of(self._states[-1]))
        return False


def span(draw, side, unit, size):
    """One worker's range of a side: as tensor parallelism of that size gives it, or any at all."""
    blocks = -(-side // unit)
    if size:
        first = (rank := draw.randrange(size)) * blocks // size
        last = max((rank + 1) * blocks // size, first + 1)
    else:
        first, last = sorted(draw.sample(range(blocks + 1), 2))
    return first * unit, min(last * unit, side)


def any_layout(draw, whole):
    size, slices = draw.choice([1, 2, 3, 4, 8, 16, None]), {}
    pieces = [piece for piece in whole.slices if piece.is_weight or not piece.format]
    embedding = next(piece for piece in pieces if piece.name == "embed.weight")
    pieces.append(Slice(TIED, embedding.shape, embedding.box, embedding.dtype))
    for piece in draw.sample(pieces, len(pieces)):
        dtype = piece.dtype if piece.format or draw.random() < 0.8 else draw.choice(["float16", "bfloat16", "float32"])
        for _ in range(draw.choice([1, 1, 1, 2, 3])):  # which may overlap
            box, dims = list(piece.box), range(len(piece.shape))
            for dim in draw.sample(dims, min(len(dims), draw.choice([1, 1, 1, 2, 3]))):
                box[dim] = span(draw, piece.shape[dim], piece.units[dim], size)
            own = Slice(piece.name, piece.shape, tuple(box), dtype, piece.role, piece.short_format)
            slices |= dict.fromkeys(own.stored if piece.is_weight else [own])
    return Layout(tuple(slices))


def laid_out(layout, checkpoint):
    """The mirror of a cold start."""
    data = np.zeros(layout.offsets[-1], np.uint8)
    for piece, start in zip(layout.slices, layout.offsets, strict=False):
        piece.values(data[start:]).copy_(checkpoint[piece.name][index(piece.box)])
    return data


class Walk:
    """One worker's life. At most one bit of its mirror is flipped at a time."""

    def __init__(self, history, draw, seen):
        self._history, self._draw, self._seen = history, draw, seen
        self._layout, self._at = any_layout(draw, history.layout), draw.randrange(len(history.records))
        start = draw.choice([None, history.checkpoints[self._at], draw.choice(history.checkpoints)])
        self._reader = Reader(history.address, self._layout, history.token, start)
        self._mirror, self._flipped = self._reader.mirror, None

    def step(self):
        draw, mirror, count = self._draw, self._mirror, len(self._history.records)
        self._at = (
            draw.choice([self._at + 1] * 6 + [self._at, self._at + 2, self._at + 4, draw.randrange(count)]) % count
        )
        record, wanted = self._history.records[self._at], laid_out(self._layout, self._history.checkpoints[self._at])
        if draw.random() < 0.2 and self._flipped is None and mirror.complete:
            self._flip_in_mirror(wanted)
        if draw.random() < 0.2:
            self._flip_beside()
        before, was_complete = mirror.data.copy(), mirror.complete
        if draw.random() < 0.2:
            self._interrupt(record)
        try:
            self._stage(record, wanted, before)
        except (DamageError, ReplicaError):
            assert self._flipped is not None
            mirror.roll_back()
            self._seen["failures"] += 1
            self._stage(record, wanted, before)
            assert np.array_equal(mirror.data, wanted)
        if draw.random() < 0.2 and was_complete and mirror.complete:
            mirror.roll_back()
            assert np.array_equal(mirror.data, before)
            return
        mirror.accept()
        assert mirror.complete
        if np.array_equal(mirror.data, wanted):
            self._flipped = None
            assert mirror.audit() == []

    def _stage(self, record, wanted, before):
        mirror = self._mirror
        self._reader.stage(record)
        rewritten, positions = mirror.staged
        patched = np.concatenate([np.empty(0, np.int64), *positions])
        assert len(np.unique(patched)) == len(patched)
        is_told = np.repeat(np.isin(range(len(self._layout.slices)), rewritten), np.diff(self._layout.offsets))
        is_told[patched] = True
        assert is_told[mirror.data != before].all()
        assert np.array_equal(mirror.data[patched], wanted[patched])
        self._seen["patches" if len(patched) else "others"] += 1
        wrong = np.flatnonzero(mirror.data != wanted).tolist()
        assert wrong in ([], [self._flipped])
        if wrong and (is_told[wrong[0]] or self._draw.random() < 0.5):  # a commit checks what it will copy
            mirror.check()
            raise AssertionError("a damaged byte passed the check")

    def _flip_in_mirror(self, wanted):
        """Mostly where the next version has a change."""
        changed = np.flatnonzero(self._mirror.data != wanted)
        at = self._draw.choice(changed) if len(changed) and self._draw.random() < 0.7 else 0
        self._mirror.data[at] ^= 1 << self._draw.randrange(8)
        self._flipped = at

    def _flip_beside(self):
        """So many that a step meets one."""
        if intake := self._reader.loader._tiles:
            kept = intake[1]._beside._data
            kept[self._draw.randrange(7) :: self._draw.choice([7, 1009])] ^= 1 << self._draw.randrange(8)

    def _interrupt(self, record):
        turns, last = itertools.count(), self._draw.choice([1, 2, 3, 5, 8])

        def turn():
            if next(turns) >= last:
                raise InterruptedError
            return contextlib.nullcontext()

        with contextlib.suppress(InterruptedError, *([DamageError] if self._flipped is not None else [])):
            self._reader.stage(record, turn)
        self._mirror.roll_back()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 20))])
def test_a_mirror_gets_the_bytes_of_a_cold_start_or_the_load_fails_and_the_next_one_heals(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "LEAST_STRIP_BYTES", 512)
    monkeypatch.setattr(catalog, "TILE_BYTES", 4096)
    monkeypatch.setattr(writer, "LONGEST_CHAIN", 5)
    monkeypatch.setattr(fold, "ROUND_SHARE", 0)
    history, draw, seen = History(f"file://{tmp_path}/run", seed, 2), random.Random(seed), Counter()
    manifests = [record.manifest for record in history.records]
    assert any(new.parent and new.shares[0].cut != old.shares[0].cut for old, new in itertools.pairwise(manifests))
    assert any(manifests[number].parent for number in chain_at(history.address, history.token).anchors())
    for _ in range(12):
        monkeypatch.setattr(fold, "BATCH_BYTES", draw.choice([10_000, 1 << 20]))
        monkeypatch.setattr(fold, "LEAST_ROUND_BYTES", draw.choice([3000, 1 << 20]))
        monkeypatch.setattr(spans, "GAP_BYTES", draw.choice([0, 1 << 15]))
        monkeypatch.setattr(loader, "CHUNK_BYTES", draw.choice([500, 1 << 20]))
        walk = Walk(history, draw, seen)
        for _ in range(15):
            walk.step()
    assert min(seen["patches"], seen["failures"], seen["others"]) > 3, seen


def test_values_that_the_served_dtype_cannot_hold_are_refused_every_time(tmp_path):
    address, state = f"file://{tmp_path}/run", {"w": torch.ones(64, dtype=torch.bfloat16)}
    with ckptsync.Publisher(address, like=module_of(state)) as publisher:
        publisher.publish(state)
        publisher.publish({"w": 1e6 * state["w"]})
    reader = Reader(address, Layout((Slice("w", (64,), ((0, 64),), "float16"),)))
    reader.load(reader.chain.record(0))
    for _ in range(2):
        with pytest.raises(ReplicaError, match="float16 cannot hold"):
            reader.load(reader.chain.record(1))
    assert reader.differing(state) == []
