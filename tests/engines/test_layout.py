"""A weight in a kernel's layout, patched step by step, against that kernel's work in plain torch."""

import numpy as np
import pytest
import torch

from ckptsync.device.patch import NO_EDITS, Edits, Runs
from ckptsync.engines.arrangement import RULES, Arrangement, ScaleMap, ScaleRule, patterns
from ckptsync.engines.arrangement.positions import distances, find_positions
from ckptsync.engines.arrangement.weight import Weight
from ckptsync.replica.writer import NoPatchError

FP8 = torch.float8_e4m3fn
SHAPE, BLOCK, GRID = (3, 20, 40), (8, 16), (3, 3, 3)  # the blocks at two edges are partial
CODES = int(np.prod(SHAPE))


def shuffle(stack):
    """Reverses the matrices, swaps the halves of their rows, and transposes them."""
    return np.ascontiguousarray(np.roll(stack[::-1], stack.shape[1] // 2, axis=1).transpose(0, 2, 1)).ravel()


def spread(grid):
    return grid.repeat_interleave(BLOCK[0], 1).repeat_interleave(BLOCK[1], 2)[:, : SHAPE[1], : SHAPE[2]]


def kernel(data, rule):
    """The live bytes: those of the values, and then those of the scales."""
    codes = torch.from_numpy(data[:CODES].reshape(SHAPE)).view(FP8)
    scales = torch.from_numpy(data[CODES:].view(np.float32).reshape(GRID))
    if rule.requantizes:
        values = codes.float() * spread(scales)
        largest = torch.nn.functional.max_pool2d(values.abs(), BLOCK, ceil_mode=True)
        scales = (largest.clamp(min=1e-4) / 448).log2().ceil().exp2()
        codes = (values / spread(scales)).to(FP8)
    scales = scales.clamp(min=rule.least)
    return np.concatenate([shuffle(codes.view(torch.uint8).numpy()), shuffle(scales.numpy()).view(np.uint8)])


def learn(marks, shape, cell_bytes, move=shuffle):
    runs = []
    for digit in range(patterns.DIGITS):
        marks.fill(stack := np.empty(shape, np.uint8), digit)
        runs.append(move(stack))
    return marks.read(runs, shape, 0, cell_bytes)


def make(rule, rng):
    data = np.zeros(CODES + 4 * np.prod(GRID), np.uint8)
    codes, scales = data[:CODES].reshape(SHAPE), data[CODES:].view(np.float32).reshape(GRID)
    patterns.random_blocks(codes, scales, BLOCK, 0, rng)
    scaling = ScaleMap(BLOCK, learn(patterns.EXPONENT_MARKS, GRID, 4), False, rule)
    forms = form, grid = torch.from_numpy(codes), torch.from_numpy(scales)
    pairs = [(matrix, matrix) for matrix in form]
    sources = find_positions(scaling, forms, pairs, [(grid, distances(grid, data.ctypes.data))], data)
    return data, scales, Weight(Arrangement(learn(patterns.VALUE_MARKS, SHAPE, 1), scaling), data, sources)


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_patches_gives_what_the_kernel_would(rule, seed):
    rng = np.random.default_rng(seed)
    data, scales, weight = make(rule, rng)
    live, blocks = kernel(data, rule), weight.read_blocks()
    for _ in range(150):
        offsets = rng.integers(CODES, size=rng.integers(20))
        offsets = np.unique([*offsets, *rng.permutation(blocks.witnesses)[:2]]).astype(np.int64)
        old = data[offsets]
        data[offsets] = rng.choice([0, 3, 0x60, 0x75, 0x76, 0xF6, 0x77, 0x7E, 0xFE], len(offsets))
        if rng.random() < 0.3:
            scales.flat[rng.integers(scales.size)] = patterns.CASES[rng.integers(len(patterns.CASES))][1]
        parts, blocks = weight.translate(blocks, Edits(offsets, data[offsets]), old, (0, CODES), limit=CODES * 2)
        edits = Runs.joined(parts).edits()
        assert len(set(edits.addresses)) == len(edits.addresses)
        live[edits.addresses] = edits.values
        assert np.array_equal(live, kernel(data, rule))

    route = np.array([[0, 0, 1, CODES, 0, 0]])
    assert weight.holds_values(blocks, data, route, live)
    live[rng.integers(CODES)] ^= 1
    assert not weight.holds_values(blocks, data, route, live)


def test_a_change_that_leaves_the_scales_alone_costs_one_edit_a_byte():
    data, _, weight = make(ScaleRule(True), np.random.default_rng(0))
    blocks, offsets = weight.read_blocks(), np.arange(0, CODES, 97)
    data[offsets] ^= 0x80
    parts, _ = weight.translate(blocks, Edits(offsets, data[offsets]), data[offsets] ^ 0x80, (0, CODES), limit=0)
    assert sum(len(edits.values) for edits in parts) == len(offsets)


@pytest.mark.parametrize("cause", ["its scale moves", "its peak falls"])
def test_a_block_that_is_read_whole_must_have_the_codes_that_the_changes_left(cause):
    data, scales, weight = make(ScaleRule(True), np.random.default_rng(0))
    codes = data[:CODES].reshape(SHAPE)
    codes[0, :8, :16], codes[0, 0, 0], scales[0, 0, 0] = 0x30, 0x7E, 2**-9
    blocks, offsets = weight.read_blocks(), np.array([0])
    if cause == "its scale moves":
        scales[0, 0, 0] *= 2
    else:
        data[0] = 0x60

    def translate():
        return weight.translate(blocks, Edits(offsets, data[offsets]), np.array([0x7E], np.uint8), (0, CODES), CODES)

    assert translate()
    for row, column, bit in np.ndindex(*BLOCK, 8):
        if row or column:
            codes[0, row, column] ^= 1 << bit
            assert translate() is None
            codes[0, row, column] ^= 1 << bit


@pytest.mark.parametrize("scale", [2**-9 * (1 + 2**-22), 2**-9 * (1 - 2**-22), 0, -1, 1e-38, np.inf, np.nan])
def test_a_scale_that_a_device_might_round_otherwise_is_left_to_the_device(scale):
    data, scales, weight = make(ScaleRule(True), np.random.default_rng(0))
    data[0] = 0x7E
    blocks = weight.read_blocks()
    scales[0, 0, 0] = scale
    assert weight.translate(blocks, NO_EDITS, NO_EDITS.values, (0, CODES), limit=CODES) is None


def test_requantizing_more_than_the_limit_is_declined():
    _, scales, weight = make(ScaleRule(True), np.random.default_rng(0))
    blocks = weight.read_blocks()
    scales *= 2
    assert weight.translate(blocks, NO_EDITS, NO_EDITS.values, (0, CODES), limit=CODES // 2) is None


@pytest.mark.parametrize("move", [lambda stack: stack.ravel() // 2, lambda stack: stack[:, 1:].ravel()])
def test_a_kernel_that_changes_or_drops_marks_has_no_map(move):
    with pytest.raises(NoPatchError, match="unknown way"):
        learn(patterns.VALUE_MARKS, SHAPE, 1, move)
