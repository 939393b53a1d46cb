"""Real vLLM, with no setting of ckptsync's, on broken checkpoints and on their repaired copies."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers

from tests.support.engines import PROMPT, use_fork_server
from tests.support.exports import ATTENTION, DIALECTS, MLP, Export, doctor
from tests.support.stock import next_logprobs

SOUND = 0.1  # FP8 alone costs about 0.06


def served(folder, **args):
    """Raises what the engine raises."""
    use_fork_server()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return torch.tensor(pool.submit(next_logprobs, os.fspath(folder), args).result())


@pytest.fixture(scope="module")
def error_of(tmp_path_factory):
    """The mean error of vLLM's logprobs, against transformers on the model that the exports were quantized from."""
    folder = Export("bf16").save(tmp_path_factory.mktemp("bf16"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).detach()
    return lambda folder, **args: (served(folder, **args) - expected).abs().mean()


def broken_and_repaired(export, folder, codes, *flags):
    broken = export.save(folder / "broken")
    assert doctor(broken, *flags).codes == codes
    assert doctor(broken, "--fix", folder / "repaired", *flags).status == 0
    return broken, folder / "repaired"


@pytest.mark.long
def test_uncalibrated_kv_scales_give_nan_until_they_are_dropped(error_of, tmp_path):
    export = Export("ct-block-kv")
    for x in "kv":
        export.tensors[f"{ATTENTION}.{x}_scale"].zero_()
    broken, repaired = broken_and_repaired(export, tmp_path, {"kv-scale-zero"})
    assert error_of(broken).isnan()
    assert error_of(repaired) < SOUND


@pytest.mark.long
def test_input_scales_of_zero_give_rubbish_until_activations_are_dynamic(error_of, tmp_path):
    export = Export("autofp8")
    for layer in (0, 1):
        export.tensors[f"model.layers.{layer}.mlp.down_proj.input_scale"].zero_()
    broken, repaired = broken_and_repaired(export, tmp_path, {"input-scale-zero"})
    assert error_of(broken) > 5 * SOUND
    assert error_of(repaired) < SOUND


@pytest.mark.long
def test_with_quant_method_fp8_a_kv_scale_of_zero_is_a_bare_assertion(error_of, tmp_path):
    export = Export("fp8-block")
    export.tensors |= {f"model.layers.{i}.self_attn.{x}_scale": torch.tensor(0.02 * i) for i in (0, 1) for x in "kv"}
    broken, repaired = broken_and_repaired(export, tmp_path, {"kv-scale-zero"}, "--kv-cache-dtype", "fp8")
    with pytest.raises(AssertionError, match=r"^$"):
        served(broken, kv_cache_dtype="fp8")
    assert error_of(repaired, kv_cache_dtype="fp8") < SOUND


@pytest.mark.long
def test_vllm_refuses_an_orphan_group_until_it_is_removed(error_of, tmp_path):
    export = Export("quark-fp8")
    export.settings |= dict(layer_quant_config={}, kv_cache_quant_config={})
    export.settings["export"]["kv_cache_group"] = ["*kv_b_proj"]
    export.tensors = {
        name: each for name, each in export.tensors.items() if not name.endswith(("input_scale", "output_scale"))
    }
    export.settings["global_quant_config"]["input_tensors"] = dict(
        dtype="fp8_e4m3", qscheme="per_tensor", is_dynamic=True
    )
    broken, repaired = broken_and_repaired(export, tmp_path, {"kv-group-orphan"})
    with pytest.raises(ValueError, match="kv_cache_group"):
        served(broken)
    assert error_of(repaired) < SOUND


@pytest.mark.long
@pytest.mark.parametrize("dialect", ["ct-static", "modelopt-fp8", "quark-fp8"])
def test_vllm_serves_each_dialect_after_all_repairs_at_once(dialect, error_of, tmp_path):
    export = Export(dialect).store(f"{ATTENTION}.k_proj", "float").ignore(f"{ATTENTION}.k_proj")
    export.tensors[f"{MLP}.down_proj.input_scale"].zero_()
    codes = {"fused-partly-quantized", "input-scale-zero"}
    if kv := DIALECTS[dialect][3]:
        export.tensors[f"{ATTENTION}.{kv.format(x='v')}"].zero_()
        codes.add("kv-scale-zero")
    assert error_of(broken_and_repaired(export, tmp_path, codes)[1]) < SOUND
