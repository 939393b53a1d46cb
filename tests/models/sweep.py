"""`python -m tests.models.sweep RESULTS [MODEL_TYPE ...]`: quantizes every architecture, and has vLLM load each output.

The check shares no reasoning with the product's. It loads real tensors into a real model, and compares each parameter
with that of an unquantized model which was given the same values. Only the kernels are left out. RESULTS gets a
line of JSON for each architecture, and the table of docs/models.md is printed.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.files import read_tensors, weight_files
from ckptsync.checkpoint.inquiry import ASK, Blueprint, keeping_child
from ckptsync.errors import describe
from tests.models.architectures import model_types, tiny_model

SCALES = ("_scale_inv", "_scale")  # the second is that of compressed-tensors
KV_CACHE = r"\.([qkv]|prob)_(scale|zero_point)$"  # a checkpoint need not have these


def prepare():
    os.environ.update(CKPTSYNC_CPU="0", VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    from ckptsync.engines.vllm import meta

    meta.prepare()
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    meta.META, RoutedExperts.weight_loader = torch.device("cpu"), RoutedExperts.weight_loader.__wrapped__


def dequantized(tensors, block):
    pairs = [(name, name + end) for name in tensors for end in SCALES if name + end in tensors]
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(SCALES[0])}
    for name, own in pairs:
        plain.pop(own, None)
        scales = tensors[own].float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        plain[name] = (plain[name].float() * scales[..., : plain[name].shape[-2], : plain[name].shape[-1]]).bfloat16()
    return plain


@torch.no_grad()
def loaded(config, tensors):
    """vLLM's parameters. What its loader leaves alone is NaN."""
    from vllm.config import set_current_vllm_config

    from ckptsync.engines.vllm import meta

    built = meta.build(Blueprint(config))
    parameters = {n: p for n, p in built.model.named_parameters() if not re.search(KV_CACHE, n)}
    for parameter in parameters.values():
        if parameter.is_floating_point():
            parameter.data.copy_(torch.tensor(torch.nan))
    with set_current_vllm_config(built.config):
        built.model.load_weights((name, tensor.clone()) for name, tensor in sorted(tensors.items()))
    return {name: parameter.data for name, parameter in parameters.items()}


def verdict(source, output):
    """On one output: "whole", "rejected" if vLLM raises, or "wrong". And then why."""
    config = json.loads((output / "config.json").read_text())
    stated = config["quantization_config"]
    block = stated.get("weight_block_size") or stated["config_groups"]["group_0"]["weights"]["block_structure"]
    stored, given = (dict(read_tensors(weight_files(folder))) for folder in (output, source))
    values = dequantized(stored, block)
    for name in values.keys() & given.keys():
        if (values[name].float() - given[name].float()).norm() > given[name].float().norm() / 16:
            return "wrong", f"{name} is not the source's"
    try:
        held = dequantized(loaded(config, stored), block)
        expected = loaded({key: value for key, value in config.items() if key != "quantization_config"}, values)
    except Exception as error:
        return "rejected", describe(error)[:200]
    for name, tensor in expected.items():
        if name not in held or not torch.equal(held[name].float().nan_to_num(7), tensor.float().nan_to_num(7)):
            return "wrong", f"{name} differs"
    unfilled = [name for name, tensor in held.items() if tensor.float().isnan().any()]
    return ("unfilled", unfilled[0]) if unfilled else ("whole", "")


def attempt(source, output):
    notes = []
    try:
        scheme = quantize_checkpoint(source, output, say=notes.append)
    except ckptsync.SyncError as error:
        return dict(outcome="refused", why=str(error).replace(str(source), "MODEL"))
    outcome, why = verdict(source, output)
    return dict(outcome=outcome, why=why, block=scheme.block[0], notes=notes)


def loads_unquantized(source):
    """Whether vLLM itself takes the checkpoint as transformers has saved it."""
    try:
        held = loaded(json.loads((source / "config.json").read_text()), dict(read_tensors(weight_files(source))))
    except Exception:
        return False
    return not any(tensor.float().isnan().any() for tensor in held.values())


def served(source):
    try:
        return ckptsync.vllm_args(source).get("hf_overrides", {}).get("quantization_config", "unquantized")
    except ckptsync.SyncError:
        return "refused"


def examine(architecture):
    with tempfile.TemporaryDirectory() as scratch:
        source, output, guessed = (Path(scratch, name) for name in ("source", "output", "guessed"))
        try:
            tiny_model(architecture).save_pretrained(source)
        except Exception as error:
            return dict(outcome="no model", why=describe(error)[:200])
        result, stated = attempt(source, output), served(source)
        if output.exists():
            result["agrees"] = stated == json.loads((output / "config.json").read_text())["quantization_config"]
        else:
            result["loads_unquantized"] = loads_unquantized(source)
        with mock.patch.dict(os.environ, {ASK: "0"}):
            return result | dict(
                served="fp8" if isinstance(stated, dict) else stated, by_names=attempt(source, guessed)
            )


def row_of(result):
    """The first two cells of the row in the manual's table."""
    if result["outcome"] == "no model":
        return "5 Not tried: no tiny model could be made", ""
    if result["outcome"] == "whole":
        lists = (note.partition(" (")[0] for note in result["notes"] if "stay unquantized" in note)
        names = (name.removesuffix(".weight") for names in lists for name in re.findall(r"[\w.*]+\.[\w.*]+", names))
        left = sorted({"experts" if ".experts." in name else name.rpartition(".")[2] for name in names})
        return f"1 FP8, {result['block']}x{result['block']}", ", ".join(f"`{name}`" for name in left)
    if result["served"] == "unquantized" and result["loads_unquantized"]:
        return "2 Synced unquantized; `quantize` refuses", "all"
    if result["loads_unquantized"]:
        return "3 `quantize` refuses, though vLLM loads it", ""
    return "4 `quantize` refuses: on a CPU, vLLM does not build or load the BF16 model either", ""


def table(results):
    rows = defaultdict(list)
    for result in results:
        rows[row_of(result)].append(result["model_type"])
    lines = ["| Result | Also left in BF16 | Count | `model_type` |", "|---|---|---|---|"]
    for (outcome, left), types in sorted(rows.items()):
        lines.append(f"| {outcome[2:]} | {left} | {len(types)} | {', '.join(sorted(types))} |")
    return "\n".join(lines)


def read(results):
    return [json.loads(line) for line in Path(results).read_text().splitlines()]


def main(results, *chosen):
    prepare()
    with keeping_child(), open(results, "w") as file:
        for architecture, model_type in model_types().items():
            if not chosen or model_type in chosen:
                try:
                    result = examine(architecture)
                except Exception as error:
                    result = dict(outcome="raised", why=describe(error)[:300])
                print(
                    json.dumps(dict(architecture=architecture, model_type=model_type) | result), file=file, flush=True
                )
    print(table(read(results)))


if __name__ == "__main__":
    main(*sys.argv[1:])
