"""Plain modules that hold other tools' formats, fed by lone and sharded trainers."""

import contextlib

import pytest
import torch

import ckptsync
from benchmarks.ranks import Ranks
from tests.support import sharded
from tests.support.formats import FORMATS
from tests.support.grouped import FORMS, their_checkpoint
from tests.support.modules import FP8, as_bytes, holding

FP8_FORMS = ["ct-block", "ct-channel", "ct-tensor", "autofp8", "quark-channel"]


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"up.weight": (304, 256), "down.weight": (256, 384)}
    return {name: (0.02 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}


def in_format(state, form):
    def parts(weight):
        if form == "gpt-oss":  # MXFP4, as stacks of groups
            mx = FORMATS["mxfp4"][1](weight)[0]
            return dict(weight_blocks=mx["weight_packed"].unflatten(1, (-1, 16)), weight_scales=mx["weight_scale"])
        return FORMATS[form][1](weight)[0]

    return {name.removesuffix("weight") + leaf: t for name, w in state.items() for leaf, t in parts(w).items()}


@contextlib.contextmanager
def serving(*modules):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, contextlib.ExitStack() as replicas:
        for module in modules:
            replicas.enter_context(ckptsync.attach(module, publisher.address))
        publisher.wait_for(len(modules))
        yield publisher.publish


def assert_holds(module, state):
    live, expected = as_bytes(module.state_dict()), as_bytes(state)
    assert [name for name in live | expected if live[name] != expected[name]] == []


def test_one_unquantized_source_feeds_replicas_of_every_fp8_format():
    modules = {form: holding(in_format(weights(0), form)) for form in FP8_FORMS}
    with serving(*modules.values()) as publish:
        for seed, wait in [(1, True), (2, False), (0, True)]:
            outcome = publish(weights(seed), wait=wait)
            assert (outcome if wait else outcome.result()).replicas
            for form, module in modules.items():
                assert_holds(module, in_format(weights(seed), form))


def test_sharded_trainers_agree_on_scales_that_span_their_shards():
    modules = {form: holding(in_format(weights(0), form)) for form in FP8_FORMS}
    layouts = ["rows", "columns", "copies", "disjoint", "copies, one by one"]
    with Ranks(3) as ranks, contextlib.ExitStack() as replicas:
        address = ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]
        for module in modules.values():
            replicas.enter_context(ckptsync.attach(module, address))
        ranks.run(sharded.wait_for, len(modules))
        for seed, layout in enumerate(layouts, 1):
            state = weights(seed)
            for _ in range(2):  # the second is a delta, in which a row's scale moves
                ranks.run(sharded.publish, state, layout)
                for form, module in modules.items():
                    assert_holds(module, in_format(state, form))
                state["up.weight"][303, 255] = 0.07
        held = as_bytes(modules["autofp8"].state_dict())
        state["down.weight"][255, 383] = torch.nan
        with pytest.raises(ckptsync.SyncError, match=r"down.weight has 1 NaN value \(first at \[255, 383\]"):
            ranks.run(sharded.publish, state, "columns")
        assert as_bytes(modules["autofp8"].state_dict()) == held


def fused_weights(seed):
    """The largest value of gate and up lies in the last shard of up."""
    state = dict(zip(["mlp.up_proj.weight", "mlp.down_proj.weight"], weights(seed).values(), strict=True))
    state["mlp.gate_proj.weight"] = weights(seed + 100)["up.weight"]
    state["mlp.up_proj.weight"][-1, -1] = 0.3 + seed
    return state


def in_grouped(state, name):
    return their_checkpoint(state, FORMS[name].name, list(state), FORMS[name].group)


def test_one_unquantized_source_feeds_replicas_of_every_grouped_format():
    modules = {name: holding(in_grouped(fused_weights(0), name)) for name in FORMS}
    with serving(*modules.values()) as publish:
        state = fused_weights(1)
        for source in (state, iter(state.items()), {name: tensor.float() for name, tensor in state.items()}):
            whole = publish(fused_weights(2))
            publish(source)
            for name, module in modules.items():
                assert_holds(module, in_grouped(state, name))
        state["mlp.down_proj.weight"][5, :3] *= -1
        assert publish({"mlp.down_proj.weight": state["mlp.down_proj.weight"]}, partial=True).wire_bytes < (
            whole.wire_bytes / 50
        )
        for name, module in modules.items():
            assert_holds(module, in_grouped(state, name))


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_a_grouped_replica_refuses_a_bad_source_and_changes_nothing(name):
    module, state = holding(in_grouped(fused_weights(0), name)), fused_weights(1)
    with serving(module) as publish:
        publish(fused_weights(0))
        if name == "nvfp4":
            with pytest.raises(ckptsync.SyncError, match=r"up_proj.weight shares its scale with mlp.gate_proj.weight"):
                publish({"mlp.up_proj.weight": state["mlp.up_proj.weight"]}, partial=True)
        with pytest.raises(ckptsync.SyncError, match=r"up_proj.weight is torch.\w+, which the served model cannot"):
            publish(state | {"mlp.up_proj.weight": state["mlp.up_proj.weight"].to(torch.uint8)})
        state["mlp.gate_proj.weight"][7, 9] = torch.inf
        with pytest.raises(ckptsync.SyncError, match=r"gate_proj.weight has 1 infinite value \(first at \[7, 9\]"):
            publish(state)
    assert_holds(module, in_grouped(fused_weights(0), name))


@pytest.mark.long
def test_sharded_trainers_feed_grouped_formats_wherever_their_shards_cut():
    modules = {name: holding(in_grouped(fused_weights(0), name)) for name in FORMS}
    with Ranks(3) as ranks, contextlib.ExitStack() as replicas:
        address = ranks.run(sharded.open_publisher, "tcp://127.0.0.1:0")[0]
        attached = {name: replicas.enter_context(ckptsync.attach(module, address)) for name, module in modules.items()}
        ranks.run(sharded.wait_for, len(modules))
        for seed, layout in enumerate(["rows", "columns", "rows, one by one", "disjoint", "disjoint, one by one"], 1):
            ranks.run(sharded.publish, state := fused_weights(seed), layout)
            for name, module in modules.items():
                assert_holds(module, in_grouped(state, name))
        for name in FORMS.keys() - {"int4"}:
            attached[name].close()
        ranks.run(sharded.publish, packed := in_grouped(fused_weights(9), "int4"), "rows")
        assert_holds(modules["int4"], packed)


@pytest.mark.parametrize("form", ["int4", "gptq", "nvfp4", "modelopt-nvfp4", "mxfp4", "gpt-oss"])
def test_four_bit_layers_pass_through_with_deltas(form):
    module, state = holding(in_format(weights(0), form)), weights(1)
    with serving(module) as publish:
        whole = publish(in_format(state, form))
        state["up.weight"][5, :3] *= -1
        step = publish(held := in_format(state, form))
        assert (step.encoding, step.wire_bytes < whole.wire_bytes / 20) == ("delta", True)

        if form not in FORMS:
            with pytest.raises(ckptsync.SyncError, match=r"module.up.weight is torch.bfloat16, but .* up\.q?weight"):
                publish({"module.up.weight": state["up.weight"]}, partial=True)
        first = next(name for name, tensor in held.items() if "scale" in name)
        with pytest.raises(ckptsync.SyncError, match=rf"{first} comes without up\.q?weight.* together"):
            publish({first: held[first]}, partial=True)
        assert_holds(module, held)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"up.weight_scale": None}, "up.weight comes without up.weight_scale"),
        ({"up.weight": torch.ones(304, 256)}, "up.weight_scale comes without up.weight in FP8"),
        ({"up.weight_scale": torch.ones(304, 1)}, r"up.weight_scale has shape \[304, 1\], but in the served"),
        ({"up.weight_scale": None, "up.weight_scale_inv": torch.ones(3, 2)}, "not of the served model's format"),
        ({"up.weight_scale": torch.tensor(0.0)}, "up.weight_scale has 1 zero or negative"),
        ({"up.weight_scale": torch.tensor(torch.inf)}, "up.weight_scale has 1 infinite"),
        ({"up.weight": torch.full((304, 256), torch.nan).to(FP8)}, "up.weight has 77824 NaN"),
        ({"up.input_scale": torch.tensor([0.0])}, "up.input_scale is 0.0 .* static activation scale must be positive"),
    ],
)
def test_a_bad_source_is_refused_and_changes_nothing(change, message):
    module = holding(held := in_format(weights(0), "autofp8") | {"up.input_scale": torch.tensor(0.5)})
    source = {name: t for name, t in (in_format(weights(1), "autofp8") | change).items() if t is not None}
    with serving(module) as publish, pytest.raises(ckptsync.SyncError, match=message):
        publish(source, partial=True)
    assert_holds(module, held)


def test_a_models_own_parameter_is_not_taken_for_an_activation_scale():
    module = holding(in_format(weights(0), "autofp8") | {"gate.input_scale": torch.tensor(0.5)})
    with serving(module) as publish:
        with pytest.raises(ckptsync.SyncError, match=r"missing gate\.input_scale"):
            publish(weights(1))
        publish(weights(1) | {"gate.input_scale": torch.tensor(-1.0)})
    assert module.gate.input_scale == -1


def test_a_static_activation_scale_is_kept_unless_it_is_sent():
    module = holding(in_format(weights(0), "autofp8") | {"up.input_scale": torch.tensor(0.5)})
    with serving(module) as publish:
        for seed, sent, expected in [(1, {}, 0.5), (2, {"up.input_scale": torch.tensor([0.25])}, 0.25), (3, {}, 0.25)]:
            publish(weights(seed) | sent)
            assert_holds(module, in_format(weights(seed), "autofp8") | {"up.input_scale": torch.tensor(expected)})
