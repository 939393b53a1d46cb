"""The time and the peak memory of a training step with `match`, over those of one without.

A step is a forward pass, a backward pass and fused Adam, on a random Llama. The model has fewer layers than its
original and a vocabulary cut in proportion, so each part keeps its share of the work. The kinds of step take turns.
On a CPU the time is the process's own, so other processes matter little.
"""

import argparse
import contextlib
import json
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.heap import release_free_heap
from ckptsync.bench.memory import Peak
from ckptsync.checkpoint.names import fused_by_name
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.choices import GROUPED
from ckptsync.formats.scheme import Scheme
from ckptsync.match.handle import Match
from ckptsync.match.search import find_parameters
from ckptsync.source.catalog import Catalog
from ckptsync.weights.layout import Arithmetic, Layout, layer_of
from ckptsync.weights.slice import Slice, dtype_name, whole

GPU = torch.cuda.is_available()
# Hidden and inner widths, heads, kv heads, layers, vocabulary, and the side of a block.
MODELS = {"SmolLM2-135M": (576, 1536, 9, 3, 30, 49152, 64), "Llama-8B": (4096, 14336, 32, 8, 32, 128256, 128)}


def make_model(name, layers, dtype):
    hidden, inner, heads, kv_heads, all_layers, vocabulary, _ = MODELS[name]
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=layers,
        vocab_size=vocabulary * layers // all_layers // 64 * 64,
        tie_word_embeddings=name.startswith("Smol"),
        use_cache=False,
    )
    with torch.device("cuda" if GPU else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def catalog_of(model, format, side):
    """What an engine would ask for, whose FP8 kernels round activations."""
    slices, arithmetic = [], {}
    fused = fused_by_name(model.state_dict()) if format == "nvfp4" else {}
    for name, weight in model.state_dict().items():
        shape = tuple(weight.shape)
        if "_proj" in name and format in GROUPED:
            form = GROUPED[format].of(name, fused=fused.get(name, ()))
            for own, header in form.headers(shape).items():
                size = tuple(header.shape)
                slices.append(Slice(own, size, whole(size), dtype_name(header.dtype), "weight", form.short()))
            arithmetic[layer_of(name)] = Arithmetic(32, ue8m0=True) if format == "mxfp8" else Arithmetic()
        elif "_proj" in name:
            form = BlockFp8.of(name, Scheme((side, side))).short()
            slices += Slice(name, shape, whole(shape), "float8_e4m3fn", "weight", form).stored
            arithmetic[layer_of(name)] = Arithmetic(side)
        else:
            slices.append(Slice(name, shape, whole(shape), "bfloat16"))
    return Catalog([Layout(tuple(slices), arithmetic=arithmetic)])


def now():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() if GPU else time.process_time()


def measured(step, lasting):
    """Seconds, and the most bytes. `lasting` are those of the parameters and the optimizer."""
    release_free_heap()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    peak, started = None if GPU else Peak(), now()
    step()
    return now() - started, torch.cuda.max_memory_allocated() if GPU else lasting + peak.bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="Llama-8B" if GPU else "SmolLM2-135M")
    parser.add_argument("--format", choices=["fp8", *GROUPED], default="fp8")
    parser.add_argument("--layers", type=int, default=8 if GPU else 5)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16" if GPU else "float32")
    parser.add_argument("--tokens", type=int, default=2048, help="in rows of 512")
    parser.add_argument("--repeats", type=int, default=9 if GPU else 3)
    args = parser.parse_args()
    model = make_model(args.model, args.layers, getattr(torch, args.dtype))
    catalog = catalog_of(model, args.format, MODELS[args.model][-1])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)
    batch = torch.randint(model.config.vocab_size, (args.tokens // 512, 512), device=model.device)
    lasting = 3 * sum(parameter.nbytes for parameter in model.parameters())

    def step(tokens=batch):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    kinds = {"plain": None, "matched weights": False, "matched weights and activations": True}
    samples = {kind: [] for kind in kinds}
    for repeat in range(-1, args.repeats):
        for kind, activations in kinds.items():
            is_plain = activations is None
            with contextlib.nullcontext() if is_plain else Match(find_parameters(model, catalog, (), activations)):
                if repeat < 0:
                    step(batch if GPU else batch[:1, :16])  # compiles the kernels
                else:
                    samples[kind].append(measured(step, lasting))
    medians = {kind: list(map(statistics.median, zip(*own, strict=True))) for kind, own in samples.items()}
    for kind, (seconds, most) in medians.items():
        row = {"step": kind, "seconds": seconds, "peak MB": most / 1e6}
        row |= {"time ratio": seconds / medians["plain"][0], "memory ratio": most / medians["plain"][1]}
        print(json.dumps(row | {"each": [round(own, 4) for own, _ in samples[kind]]}), flush=True)


if __name__ == "__main__":
    main()
