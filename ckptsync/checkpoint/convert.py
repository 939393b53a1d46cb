"""Writing the quantized form of a checkpoint."""

import functools
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import save_file

from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.config import CONFIG, stated_rounding
from ckptsync.checkpoint.contents import read_contents
from ckptsync.checkpoint.documents import ENCODING, read_config
from ckptsync.checkpoint.draft import check_vacant, draft_of, write_json
from ckptsync.checkpoint.files import Shapes, as_meta, read_tensors, refuse, shapes_of, usable_files
from ckptsync.checkpoint.inquiry import (
    ASK,
    Blueprint,
    Headers,
    absent_experts,
    fused_weights,
    keeping_child,
    recipe_for,
    review,
    why_not_asked,
)
from ckptsync.checkpoint.names import nested_towers
from ckptsync.checkpoint.recipe import Recipe
from ckptsync.checkpoint.repos import Folder
from ckptsync.checkpoint.rules import not_understood
from ckptsync.checkpoint.shards import INDEX, missing
from ckptsync.checkpoint.stacks import find_stacks, split, split_headers
from ckptsync.checkpoint.syncable import stated_quantization
from ckptsync.errors import InputError, UnsupportedError, listed
from ckptsync.formats.base import Format
from ckptsync.formats.checks import check_kv_scale, is_finite, refuse_non_finite
from ckptsync.formats.choices import Quantized, chosen, joined
from ckptsync.formats.dispatch import quantize_named
from ckptsync.formats.scheme import FLOATS, SCALE_SUFFIX, ScaleFormat, Scheme

SHARD_BYTES = 256 << 20  # memory in use is one shard and one source tensor
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack"}


def quantize_checkpoint(
    src: Path,
    dst: Path,
    *,
    format: Quantized = "fp8",
    block: tuple[int, int] | None = None,
    scale: ScaleFormat = "float",
    keep: Sequence[str] = (),
    trust_remote_code: bool = False,
    say: Callable[[str], None] = lambda note: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Scheme:
    """Writes the checkpoint in `src` to `dst`, quantized. `dst` appears whole or not at all.

    `say` is told what stays unquantized, and `progress` counts tensors.
    """
    if (grouped := chosen(format, block, Quantized)) and scale != "float":
        raise InputError(f"The format {format} has no choice of scales. Leave --scale out.")
    if not src.is_dir():
        raise InputError(f"{src} is not a folder. Give the folder that holds config.json and the weights.")
    check_vacant(dst)
    repo = Folder(src)
    config, _ = read_config(repo, {})
    if stated_quantization(config):
        raise InputError(f"{src} is already quantized. Start from the BF16 checkpoint.")
    contents = read_contents(repo, config)
    files = usable_files(src, contents, tolerated={ENCODING})  # the config and the index are written anew
    companions = [name for name in repo.names() if _is_companion(name)]  # the tokenizer, the chat template and so on
    refuse(src, (missing(repo, name) for name in companions if repo.link(name) and repo.size(name) is None))
    nested = nested_towers(contents.tensors, config)
    headers = {nested.get(name, name): as_meta(tensor) for name, tensor in contents.tensors.items()}
    blueprint, served = Blueprint(config, str(src), trust_remote_code), split_headers(headers)
    with keeping_child():
        recipe, shapes = recipe_for(blueprint, headers, block, keep, grouped=grouped), shapes_of(served)
        notes = [note for _, note in recipe.notes(shapes)]
        _check_proven(src, config, recipe, shapes, notes)
        scheme = Scheme(recipe.block, scale, stated_rounding(config))
        if recipe.is_compressed and scale != "float":
            raise InputError(f"vLLM takes {src} only as compressed-tensors, which has float scales. Leave --scale out.")
        config = config | {"quantization_config": recipe.stated(scheme, grouped)}
        forms: dict[str, Format] = {}
        if recipe.is_compressed:
            forms = {name: compressed.block_form(name, scheme) for name in recipe.weights}
        if grouped:
            forms = {name: grouped.of(name, grouped.group, scheme.rounding) for name in recipe.weights}
            forms = joined(forms, functools.partial(fused_weights, blueprint, served))
            stored = compressed.grouped_headers(served, forms)
            _check_loaded(src, msgspec.structs.replace(blueprint, config=config), stored, format)
    config.pop("transformers_weights", None)  # it names a file of the source

    def source() -> Iterable[tuple[str, torch.Tensor]]:
        return split(((nested.get(name, name), t) for name, t in read_tensors(files)), find_stacks(headers))

    dst = dst.resolve()
    with draft_of(dst) as draft:
        for name in companions:
            if repo.size(name) is not None:
                shutil.copyfile(src / name, draft / name)
        write_json(draft / CONFIG, config)
        tensors = _converted(source, recipe.weights, forms, scheme, lambda n: progress(n, len(shapes)))
        _save_shards(tensors, draft)
        draft.replace(dst)
    for note in notes:
        say(note)
    if recipe.unproven:
        say(f"The layers were chosen by name, and the output is not proven against vLLM's loader: {recipe.unproven}.")
    return scheme


def _check_proven(src: Path, config: dict[str, Any], recipe: Recipe, shapes: Shapes, notes: list[str]) -> None:
    """Refuses a recipe that quantizes nothing, or that vLLM was asked about and could not confirm."""
    absent = absent_experts(shapes)
    if absent and not recipe.unproven:
        raise InputError(f"{src} lacks {listed(absent, 3)}. Fetch or save the checkpoint again.")
    if recipe.unproven and not why_not_asked(config):
        remote = " If the model has code of its own, add --trust-remote-code." if config.get("auto_map") else ""
        by_names = f" To quantize it unproven, by its tensors' names, set {ASK}=0."
        raise UnsupportedError(
            f"Cannot prove that vLLM would load {src} once quantized: {recipe.unproven}. Nothing was written. "
            "Compare the folder with the maker's, or check it with `ckptsync doctor`."
            f"{remote}{'' if not_understood(config, shapes) else by_names}"
        )
    if not recipe.weights:
        found = " ".join(notes) or "Expected matrices named like layers.0.mlp.up_proj.weight, and not kept."
        raise UnsupportedError(
            f"Found nothing to quantize in {src}. {found} `ckptsync serve` takes the model as it is, and syncs it "
            "unquantized."
        )


def _check_loaded(src: Path, blueprint: Blueprint, stored: Headers, format: str) -> None:
    """Refuses a grouped format that vLLM's loader would not take. The recipe was proven only in block FP8."""
    if why_not_asked(blueprint.config):
        return
    found = review(blueprint, stored)
    faults = [f"it fails on {name} ({error})" for name, error in found.rejected.items()]
    faults += [f"it has no place for {name}" for name in (*found.misshapen, *found.mislabelled)]
    faults += [f"it does not fill {name}" for name in found.unfilled]
    if fault := found.unbuilt or next(iter(faults), None):
        raise UnsupportedError(
            f"vLLM would not load {src} in {format}: {fault}. Nothing was written. Leave that layer unquantized with "
            "--keep, or choose another format."
        )


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05d}-of-{count:05d}.safetensors" if count > 1 else "model.safetensors"


def _is_companion(name: str) -> bool:
    return Path(name).suffix not in _WEIGHT_SUFFIXES and not name.endswith(".index.json")


def _converted(
    source: Callable[[], Iterable[tuple[str, torch.Tensor]]],
    weights: Collection[str],
    forms: Mapping[str, Format],
    scheme: Scheme,
    progress: Callable[[int], None],
) -> Iterator[dict[str, torch.Tensor]]:
    """The tensors to write for each tensor of `source`. `weights` become block FP8, unless `forms` has them.

    Fused weights share their statistics and may lie in different files, so for those the source is read twice.
    """
    fused = {name for name, form in forms.items() if form.fused}
    shared = {}
    if fused:
        shared = {name: compressed.measure(forms[name], tensor) for name, tensor in source() if name in fused}
    for done, (name, tensor) in enumerate(source(), 1):
        if form := forms.get(name):
            measured = (shared[other] for other in form.fused)
            parts = [own for own in measured if own is not None]
            statistics = torch.stack(parts).amax(0) if parts else compressed.measure(form, tensor)
            yield compressed.quantize(form, tensor, statistics)
        elif name in weights:
            yield dict(zip((name, name + SCALE_SUFFIX), quantize_named(name, tensor, scheme), strict=True))
        else:
            if name.endswith((".k_scale", ".v_scale")) and tensor.numel() == 1:
                check_kv_scale(name, tensor.to(getattr(torch, scheme.rounding)))
            elif tensor.dtype in FLOATS and not is_finite(tensor):
                refuse_non_finite(name, tensor, tensor.dtype)
            is_part = tensor.nbytes < tensor.untyped_storage().nbytes() or not tensor.is_contiguous()  # of a stack
            yield {name: tensor.clone(memory_format=torch.contiguous_format) if is_part else tensor}
        progress(done)


def _save_shards(groups: Iterable[dict[str, torch.Tensor]], folder: Path) -> None:
    """Writes safetensors files and their index. The tensors of each group stay in one file."""
    shard: dict[str, torch.Tensor] = {}
    saved: list[list[str]] = []
    held = total = 0

    def flush() -> None:
        save_file(shard, folder / str(len(saved)), metadata={"format": "pt"})
        saved.append(list(shard))
        shard.clear()

    for group in groups:
        size = sum(tensor.nbytes for tensor in group.values())
        if shard and held + size > SHARD_BYTES:
            flush()
            held = 0
        shard.update(group)
        held, total = held + size, total + size
    flush()

    weight_map = {}
    for number, names in enumerate(saved):
        file = (folder / str(number)).rename(folder / shard_name(number, len(saved)))
        shutil.copymode(folder / CONFIG, file)  # safetensors makes its files private
        weight_map.update(dict.fromkeys(names, file.name))
    if len(saved) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
