"""A replica of another model than the stored one is refused, with a cure that works."""

import pytest
import torch
from torch import nn

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.formats.scheme import Scheme
from ckptsync.replica import catchup
from tests.support.models import make_model, save_model
from tests.support.modules import Served, as_bytes, assert_holds, holding, weights
from tests.support.stored import assert_same_tensors, config_in, exported, tensors_in


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(catchup, "FIRST_RETRY_S", 0.01)


@pytest.fixture
def address(tmp_path):
    return f"file://{tmp_path}/run"


def sync(address, source, like, target, **options):
    with ckptsync.Publisher(address, like=like) as publisher, ckptsync.attach(target, address, **options):
        publisher.publish(source, min_replicas=1, timeout=60)


def assert_refused(address, source, like, target, message, **options):
    """In a store of its own, so that the target is not offered the version again."""
    before = as_bytes(target.state_dict())
    with pytest.raises(ckptsync.SyncError, match=message):
        sync(f"{address}-refused", source, like, target, **options)
    assert as_bytes(target.state_dict()) == before


def checkpoint_of(folder, kind, block=None, **overrides):
    quantize_checkpoint(save_model(folder / "bf16", kind, **overrides), folder / "fp8", block=block)
    return folder / "fp8"


def serving(folder):
    """A plain module with a checkpoint's tensors, config and tying."""
    from transformers import AutoConfig

    module = holding({name: torch.ones_like(tensor) for name, tensor in tensors_in(folder).items()})
    module.config = AutoConfig.for_model(**config_in(folder))
    if module.config.tie_word_embeddings:
        module.lm_head, table = nn.Module(), module.model.embed_tokens
        module.lm_head.weight = table.weight = nn.Parameter(table.weight)
    return module


def assert_has(module, folder):
    expected = tensors_in(folder)
    assert_same_tensors({name: module.state_dict()[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("moe", {}, "only the store has model.layers.0.mlp.gate_proj.weight"),
        ("dense", dict(num_hidden_layers=3), "the store has no model.layers.2"),
        ("dense", dict(vocab_size=600), r"has shape \[500, 256\] in the store, and \[600, 256\] here"),
        ("dense", dict(rms_norm_eps=1e-3), "config.rms_norm_eps is 1e-06 in the store but 0.001 in the served model"),
        ("tied", {}, "only the replica ties"),
    ],
    ids=["kind", "depth", "shape", "config", "tying"],
)
def test_another_model_is_refused_and_each_cure_works(address, tmp_path, kind, overrides, message):
    source, module = make_model("dense", 1), serving(served := checkpoint_of(tmp_path, kind, **overrides))
    assert_refused(
        address, source, None, module, f"{message}.*`ckptsync export` writes.*like= the model that it serves"
    )

    sync(address, make_model(kind, **overrides), tmp_path / "bf16", module)
    assert_has(module, served)
    stored = exported(f"{address}-refused", tmp_path / "stored")
    sync(f"{address}-refused", source, None, module := serving(stored))
    assert_has(module, stored)


def test_a_replica_that_does_not_tie_gets_the_stored_embedding_as_its_head(address, tmp_path):
    sync(address, model := make_model("tied", 1), None, module := serving(checkpoint_of(tmp_path, "dense")))
    assert module.lm_head.weight.equal(model.model.embed_tokens.weight)


def test_other_blocks_are_refused_and_the_cure_works(address, tmp_path):
    module, source = serving(served := checkpoint_of(tmp_path, "dense", (64, 64))), tmp_path / "bf16"
    message = r"128x128 blocks in the store, and 64x64 here.*like= a folder from `ckptsync quantize --block 64x64`"
    assert_refused(address, source, source, module, message, block=(64, 64))
    sync(address, source, served, module, block=(64, 64))
    assert_has(module, served)


def test_a_replica_that_is_not_quantized_is_refused_and_the_cure_works(address, tmp_path):
    source, module = save_model(tmp_path / "bf16", "dense", 1), make_model("dense")
    message = r"only the store has \S+ in block FP8.*with store= and without like="
    assert_refused(address, source, source, module, message)
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", store=address) as publisher,
        ckptsync.attach(module, publisher.address),
    ):
        publisher.publish(source)
    assert_same_tensors(tensors_in(found := exported(address, tmp_path / "stored")), tensors_in(source))
    assert config_in(found) == config_in(source)


def test_a_module_that_wants_powers_of_two_refuses_other_scales(address):
    assert_refused(address, weights(1), Served(), Served(), "is not all powers of two.*like= a module", scale="ue8m0")
    module, source = Served(), weights(1) | {"up.weight": 100 * weights(1)["up.weight"]}
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(module, publisher.address, scale="ue8m0"),
    ):
        publisher.publish(source)
    sync(address, weights(2), module, other := Served(), scale="ue8m0")
    assert_holds(other, weights(2), Scheme(scale="ue8m0"))
