"""Which stacks of a checkpoint are split, and into what."""

import pytest
import torch

from ckptsync.checkpoint.stacks import find_stacks, split, split_headers

NAMES = {
    "transformers": ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    "granite": ("mlp.input_linear.weight", "mlp.output_linear.weight"),
}
GATE_UP, DOWN = NAMES["transformers"]


def meta(shapes):
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "width"), [(10, 3), (6, 3), (6, 6)])
def test_the_two_shapes_show_which_way_round_a_layer_is(names, transposed, hidden, width):
    parts = {"gate": torch.randn(4, width, hidden), "up": torch.randn(4, width, hidden)}
    parts["down"] = torch.randn(4, hidden, width)
    stacked = torch.cat([parts["gate"], parts["up"]], 1), parts["down"]
    tensors = {name: stack.mT if transposed else stack for name, stack in zip(NAMES[names], stacked, strict=True)}
    matrices = dict(split(tensors.items(), find_stacks(tensors)))
    expected = {f"mlp.experts.{n}.{part}_proj.weight": stack[n] for part, stack in parts.items() for n in range(4)}
    torch.testing.assert_close(matrices, expected, rtol=0, atol=0)


def test_block_scales_are_split_with_their_stacks():
    shapes = {GATE_UP: (2, 384, 512), DOWN: (2, 256, 384), f"{GATE_UP}_scale_inv": (2, 3, 4)}
    headers = split_headers(meta(shapes | {f"{DOWN}_scale_inv": (2, 2, 3)}))
    assert len(headers) == 12
    assert headers["mlp.experts.1.up_proj.weight"].shape == (256, 384)
    assert headers["mlp.experts.1.up_proj.weight_scale_inv"].shape == (2, 3)
    assert headers["mlp.experts.1.down_proj.weight_scale_inv"].shape == (3, 2)


UPRIGHT = {GATE_UP: (2, 400, 128), DOWN: (2, 128, 200)}
LEFT_WHOLE = {
    "biases": UPRIGHT | {f"{GATE_UP}_bias": (2, 400), f"{DOWN}_bias": (2, 128)},
    "a scale for each row": UPRIGHT | {f"{GATE_UP}.weight_scale": (2, 400, 1), f"{DOWN}.weight_scale": (2, 128, 1)},
    "a block across gate and up": UPRIGHT | {f"{GATE_UP}_scale_inv": (2, 4, 1), f"{DOWN}_scale_inv": (2, 1, 2)},
    "no gate": {"mlp.experts.up_proj": (2, 200, 128), DOWN: (2, 128, 200)},
    "shapes that disagree": UPRIGHT | {DOWN: (2, 200, 128)},
    "not experts": {name.replace("experts", "mixer"): shape for name, shape in UPRIGHT.items()},
}


@pytest.mark.parametrize("case", LEFT_WHOLE)
def test_a_layer_that_is_not_understood_stays_as_it_is(case):
    assert find_stacks(meta(UPRIGHT))
    assert split_headers(meta(LEFT_WHOLE[case])).keys() == LEFT_WHOLE[case].keys()
