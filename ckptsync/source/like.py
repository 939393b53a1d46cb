"""All of a model as one layout, with the files that make a checkpoint of it: what a store holds, or an export."""

import copy
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import nn

from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.built import headers_from_config, transformers_config
from ckptsync.checkpoint.companions import companions_in, companions_of_loaded
from ckptsync.checkpoint.config import CONFIG, MODELOPT_CONFIG, language_part, stated_rounding
from ckptsync.checkpoint.contents import read_contents
from ckptsync.checkpoint.documents import ENCODING, read_config
from ckptsync.checkpoint.files import as_meta, refuse
from ckptsync.checkpoint.inquiry import Blueprint, list_for
from ckptsync.checkpoint.layers import quantized_layers
from ckptsync.checkpoint.recipe import BLOCK_SIDES, quantization_config
from ckptsync.checkpoint.repos import Folder, HubRepo, Repo
from ckptsync.checkpoint.shards import ABSENT, DTYPES, LFS_PULL, FileTensor
from ckptsync.checkpoint.syncable import stated_quantization, why_not_syncable
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.checks import is_power_of_two
from ckptsync.formats.grouped import Grouped
from ckptsync.formats.scaled_fp8 import WHOLE
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, ScaleFormat, Scheme
from ckptsync.source.checkpoint_layout import check_config_suffices, checkpoint_layout
from ckptsync.source.configs import language_config
from ckptsync.source.factors import is_factor
from ckptsync.source.ignore import Ignore
from ckptsync.source.module_layout import State, module_layout, state_of
from ckptsync.source.names import canonical
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, whole

Origin = nn.Module | str | os.PathLike[str]


class Like(NamedTuple):
    """A whole model as a store describes it."""

    layout: Layout
    files: dict[str, bytes]
    scales: dict[Slice, bytes]  # the checkpoint's kv and input scales, which a source may leave out


def like_of(origin: Origin, ignore: Ignore) -> Like:
    """Describes a module, a folder or a Hub id. An unquantized model gets the format of `ckptsync quantize`."""
    if not isinstance(origin, nn.Module):
        name = os.fsdecode(origin)
        try:
            return _of_repo(name)
        except (InputError, UnsupportedError) as error:
            raise type(error)(f"Cannot store versions like {name!r:.300}. {error}") from error
    # Only the lead is here, and the `state_dict()` of a sharded model may wait for the other ranks.
    is_quantized = any(tensor.dtype == FP8 for tensor in (*origin.parameters(), *origin.buffers()))
    found = None if is_quantized else language_config(origin, ignore)
    if not found:
        return _of_module(origin)
    config, files = _described(found[0])
    layout, config = checkpoint_layout(Blueprint(config), _built(found[0], config))
    return Like(layout, _with_config(files, config), {})


def describes_itself(source: object, ignore: Ignore) -> bool:
    """Whether a source comes with a config: a transformers model, or a folder with a config.json."""
    if isinstance(source, nn.Module):
        return language_config(source, ignore) is not None
    return isinstance(source, str | os.PathLike) and (Path(source) / CONFIG).exists()


def _with_config(files: dict[str, bytes], config: dict[str, Any]) -> dict[str, bytes]:
    """`files` with config.json added. ModelOpt's settings go back into their own file."""
    config = {key: value for key, value in config.items() if key != "transformers_weights"}
    documents, stated = {CONFIG: config}, config.get("quantization_config")
    if isinstance(stated, dict) and "quantization" in stated and "quant_method" not in stated:
        documents[MODELOPT_CONFIG] = config.pop("quantization_config")
    return files | {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in documents.items()}


# A replica


def like_replica(workers: Iterable[Layout], origin: Origin | None, ignore: Ignore) -> Like:
    """Describes the model in a replica's format, with the config and the tokenizer of `origin`."""
    layout = _joined(list(workers))
    if isinstance(origin, nn.Module) and (found := language_config(origin, ignore)):
        config, files = _described(found[0])
    elif isinstance(origin, str | os.PathLike) and describes_itself(origin, ignore):
        repo = Folder(Path(origin))
        config, _ = read_config(repo, {})
        files = companions_in(repo, config)
    else:
        return Like(layout, {}, {})
    halves = {piece.dtype for piece in layout.slices if not piece.format} & {"float16", "bfloat16"}
    if len(halves) == 1:
        _state_dtype(config, halves.pop())
    scheme, block, grouped = _common_scheme(layout), _compressed_block(layout), _common_grouped(layout)
    if (scheme or block or grouped) and not stated_quantization(config):
        pieces = [piece.unpacked() if piece.is_packed else piece for piece in layout.slices]
        shapes = {piece.name: piece.shape for piece in pieces if piece.is_weight or not piece.format}
        weights = {piece.name for piece in pieces if piece.is_weight}
        unconverted = list_for(Blueprint(config), shapes, weights)
        if grouped:
            config["quantization_config"] = compressed.grouped_config(unconverted, grouped)
        elif scheme:
            config["quantization_config"] = quantization_config(unconverted, scheme)
        elif block:
            config["quantization_config"] = compressed.quantization_config(unconverted, block)
    is_described = bool(stated_quantization(config)) == any(piece.format for piece in layout.slices)
    return Like(layout, _with_config(files, config) if is_described else {}, {})


def _joined(layouts: list[Layout]) -> Layout:
    """The workers' layouts as one, in which each tensor is whole."""
    weights = (piece for layout in layouts for piece in layout.slices if not is_factor(piece.name, [layout.slot]))
    slices = {piece.name: piece.narrowed(whole(piece.shape)) for piece in weights}
    aliases = {alias: name for layout in layouts for alias, name in layout.aliases.items() if alias not in slices}
    ignored = {name for layout in layouts for name in layout.ignored} - slices.keys() - aliases.keys()
    return Layout(
        tuple(slices.values()),
        aliases,
        tuple(sorted(ignored)),
        any(layout.kv_scales_fixed for layout in layouts),
        layouts[0].config,
        layouts[0].empty,
        is_stored=True,
    )


def _common_scheme(layout: Layout) -> Scheme | None:
    """The block FP8 scheme of all quantized weights, or None. Float scales win over UE8M0, which they include."""
    schemes = [piece.scheme for piece in layout.slices if piece.is_weight]
    known = [scheme for scheme in schemes if scheme]
    if len(known) < len(schemes) or len({scheme.block for scheme in known}) != 1:
        return None
    return next((scheme for scheme in known if scheme.scale == "float"), known[0])


def _common_grouped(layout: Layout) -> Grouped | None:
    """The grouped format of all quantized weights. None if they differ, or if there are activation scales."""
    forms = [piece.short_format for piece in layout.slices if piece.short_format]
    own = {form.of("weight", form.group) if isinstance(form, Grouped) else None for form in forms}
    return own.pop() if len(own) == 1 and all(piece.role != "input_scale" for piece in layout.slices) else None


def _compressed_block(layout: Layout) -> tuple[int, int] | None:
    """The block of all quantized weights, if they are in the block FP8 of compressed-tensors. Otherwise None."""
    scalings = {getattr(piece.format, "scaling", None) for piece in layout.slices if piece.format}
    scaling = scalings.pop() if len(scalings) == 1 else None
    return scaling.block if scaling and scaling.method == "compressed-tensors" and WHOLE not in scaling.block else None


# A plain module


def _of_module(module: nn.Module) -> Like:
    state = state_of(module, fills_meta=True)
    scales = {name: state[name + SCALE_SUFFIX] for name in state if name + SCALE_SUFFIX in state}
    has_values = not any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    scale = _scale_format(list(scales.values())) if has_values else "float"
    layout, _ = module_layout(module, state, _block_of(state, scales), scale)
    return Like(msgspec.structs.replace(layout, is_stored=True), {}, {})


def _block_of(state: State, scales: State) -> tuple[int, int]:
    """The block that the shapes of a module's scales imply. Of several that fit, the largest usual one is taken."""
    grids = {name: (state[name].shape, own.shape) for name, own in scales.items() if state[name].dim() == own.dim() > 1}

    def side(dim: int) -> int:
        for size in (*BLOCK_SIDES, 4, 2, 1, 256, 512):
            if all(-(-shape[dim] // size) == grid[dim] for shape, grid in grids.values()):
                return size
        raise InputError(
            f"No usual block size fits the scales of the like= module, such as {min(grids)}{SCALE_SUFFIX}. Give a "
            "folder with its state dict, and a config.json whose quantization_config states the block size."
        )

    return side(-2), side(-1)


def _scale_format(scales: list[torch.Tensor]) -> ScaleFormat:
    """UE8M0 if all scales are powers of two. Scales that are all equal were never loaded, and count as float."""
    values = torch.cat([torch.empty(0), *(own.float().flatten().cpu() for own in scales)])
    return "ue8m0" if len(values.unique()) > 1 and is_power_of_two(values) else "float"


# A transformers model


def _described(config: Any) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A live transformers config as a checkpoint in 16 bits would state it, and the files of the model's origin."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    stated = json.loads(config.to_json_string(use_diff=True))
    stated.pop("quantization_config", None)  # the trainer's own, such as QLoRA's
    _state_dtype(stated, stated_rounding(stated))
    for classes in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if not stated.get("architectures") and type(config) in classes:
            stated["architectures"] = [classes[type(config)].__name__]
    return stated, companions_of_loaded(config.name_or_path, stated)


def _state_dtype(config: dict[str, Any], dtype: str) -> None:
    for part in (config, language_part(config)):
        part.update(dict.fromkeys(["dtype", *({"torch_dtype"} & part.keys())], dtype))


def _built(config: Any, stated: dict[str, Any]) -> State:
    config = copy.deepcopy(config)
    config.dtype = config.get_text_config().dtype = getattr(torch, stated_rounding(stated))
    # The trainer has loaded any code that this model needs already.
    return headers_from_config(config, trust_remote_code=type(config).__module__.startswith("transformers_modules."))


# A folder, or a model on the Hub


def _of_repo(name: str) -> Like:
    """Describes a folder or a Hub id. It reads headers and scales, and no weights."""
    is_id = not os.path.lexists(name) and re.fullmatch(r"[\w-][\w.-]*/[\w.-]+(@[\w.-]+)?", name)
    if not (is_id or os.path.isdir(name)):
        raise InputError("It is not a folder, nor a Hub id such as OWNER/NAME.")
    repo: Repo = HubRepo(name) if is_id else Folder(Path(name))
    config, _ = read_config(repo, {})
    if reason := why_not_syncable(config):
        raise UnsupportedError(reason)
    contents = read_contents(repo, config)
    is_unfetched = any(fault.code == ABSENT or fault.cure == LFS_PULL for fault in contents.faults)
    if contents.tensors or not is_unfetched:  # a download without the weights has their index all the same
        refuse(Path(name), (fault for fault in contents.faults if fault.code != ENCODING))
    for tensor in contents.tensors.values():
        if tensor.dtype not in DTYPES:
            raise UnsupportedError(f"{tensor.name} is {tensor.dtype}, which ckptsync cannot hold.")
    tensors = {canonical(name): tensor for name, tensor in contents.tensors.items()}
    headers = {name: as_meta(tensor) for name, tensor in tensors.items()}
    if not quantized_layers(headers):
        check_config_suffices(config)
    if not headers:
        model, _, revision = name.partition("@") if is_id else (name, "", "")
        headers = _built(transformers_config(model, revision or None, False, {}), config)
    layout, config = checkpoint_layout(Blueprint(config, None if is_id else name), headers)
    given = [piece for piece in layout.slices if piece.optional and piece.name in tensors]
    values = repo.map(lambda piece: _scale(repo, tensors[piece.name], piece), given)
    return Like(layout, _with_config(companions_in(repo, config), config), dict(zip(given, values, strict=True)))


def _scale(repo: Repo, tensor: FileTensor, piece: Slice) -> bytes:
    data = bytearray(repo.read(tensor.file, tensor.start, tensor.stop))
    values = torch.frombuffer(data, dtype=DTYPES[tensor.dtype]).float()
    if values.nbytes != piece.nbytes:
        raise UnsupportedError(f"{tensor.name} has {len(values)} values, where vLLM takes one for each layer.")
    if not (values.isfinite() & (values > 0)).all():
        raise InputError(f"{tensor.name} must be positive and finite. `ckptsync doctor` checks a model's scales.")
    return values.numpy().tobytes()
