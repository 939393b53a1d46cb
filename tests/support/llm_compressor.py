"""Checkpoints written by llm-compressor itself. It pins other libraries than vLLM does, so it has its own venv.

This file is also the script that runs there.
"""

import os
import subprocess
import sys
import sysconfig

# All else, torch above all, is borrowed from the venv of the tests.
PACKAGES = ["llmcompressor==0.14.0.1", "compressed-tensors==0.19.0", "transformers==5.17.0"]
PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"]


def _run(*command):
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    result = subprocess.run(list(map(str, command)), env=outside, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def run_llm_compressor(cache, source, folder):
    """Returns a checkpoint for each preset."""
    python, done = cache / "env/bin/python", cache / "installed"
    if not done.exists() or done.read_text() != repr(PACKAGES):
        _run(sys.executable, "-m", "venv", "--clear", "--without-pip", cache / "env")
        [site] = cache.glob("env/lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        _run(python, "-m", "pip", "install", "--no-compile", *PACKAGES)  # pip, unlike uv, sees what is borrowed
        done.write_text(repr(PACKAGES))
    _run(python, "-P", __file__, source, folder)
    return {preset: folder / preset for preset in PRESETS}


def _quantize(source, folder):
    import torch
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    tokens = torch.randint(500, (2, 32), generator=torch.Generator().manual_seed(0))
    samples = torch.utils.data.DataLoader([dict(input_ids=row, attention_mask=torch.ones_like(row)) for row in tokens])
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    kv = dict(num_bits=8, type="float", strategy="tensor", dynamic=False, symmetric=True)
    for preset in PRESETS:
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
        recipe = QuantizationModifier(targets="Linear", scheme=preset, ignore=["lm_head"], kv_cache_scheme=kv)
        oneshot(model=model, processor=unused, recipe=recipe, dataset=samples, pipeline="basic")
        model.save_pretrained(f"{folder}/{preset}", save_compressed=True)


if __name__ == "__main__":
    _quantize(*sys.argv[1:])
