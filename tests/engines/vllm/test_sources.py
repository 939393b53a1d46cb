"""A trainer's model, just as it is in memory, gives the engine that its merged checkpoint would."""

import pytest
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from tests.support.engines import Setup, assert_same, observe, running
from tests.support.models import make_model
from tests.support.trainers import merged, with_lora


@pytest.mark.parametrize("setup", [Setup("mla"), pytest.param(Setup("moe", 2), marks=pytest.mark.long)], ids=str)
def test_a_wrapped_model_with_fused_experts_and_lora_equals_a_cold_start(zoo, setup, tmp_path):
    model = with_lora(
        make_model(setup.kind, seed=2),
        target_modules=["embed_tokens", "o_proj", "kv_b_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        modules_to_save=["lm_head"],
    )
    merged(model).save_pretrained(tmp_path / "bf16")
    quantize_checkpoint(tmp_path / "bf16", tmp_path / "fp8")
    with running(model=str(tmp_path / "fp8"), **setup.args) as llm:
        cold = observe(llm)

    layers = model.get_decoder().layers
    layers[1] = checkpoint_wrapper(layers[1])
    layers[1].register_buffer("tokens_per_expert", layers[1].mlp.gate.weight.new_ones(4))
    trainer = nn.DataParallel(model)
    with (
        zoo.start(setup, "dummy") as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(trainer)
        assert_same(observe(llm), cold)
        if setup.kind != "mla":
            return

        layers[1].mlp.gate.e_score_correction_bias[0] += 5
        publisher.publish(trainer)
        after = observe(llm)
        changed = {name for name, _ in after.contents[0].items() ^ cold.contents[0].items()}
        assert {name.rpartition(".")[2] for name in changed} == {"e_score_correction_bias"}
        assert after.logprobs != cold.logprobs
