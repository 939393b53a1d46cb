"""Which slices this worker needs and where each goes, traced from vLLM's own loaders."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

from ckptsync.checkpoint.layers import input_scales, is_input_scale, is_unquantized
from ckptsync.engines.vllm import alignment, backports, internals, narrow
from ckptsync.engines.vllm.formats import Headers, absent_scales, as_served, is_block_fp8, live_formats, meta_tensor
from ckptsync.engines.vllm.kv_scales import ZERO_POINTS, is_kv_scale, scale_names_to_try
from ckptsync.engines.vllm.precision import widened
from ckptsync.engines.vllm.reordered import find_rows
from ckptsync.engines.vllm.units import Forms, Place, storage_of
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.base import Box
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, Scheme
from ckptsync.source.names import canonical
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice, dtype_name, whole

_LEAVE_UNQUANTIZED = "Serve the unquantized model without --quantization, which leaves such layers in 16 bits."


class PlacedCopy(NamedTuple):
    """One write of vLLM's loader: a slice, or a part of one, and the live memory that it fills."""

    piece: Slice
    part: Callable[[np.ndarray], torch.Tensor]  # of the slice's bytes
    live: torch.Tensor  # writable only between vLLM's start_reload and finish_reload
    module: str
    tensor: str


class Placement(NamedTuple):
    layout: Layout
    copies: list[PlacedCopy]
    fine_scales: list[narrow.FineScales]
    untraced: list[Slice]  # their loaders compute with them, so they go through `load_weights` whole
    computed: list[Place] | None  # the tensors that those fill, unless vLLM does not say


@internals.quiet_loaders()
def trace(model: nn.Module, headers: Headers) -> Any:
    """Returns vLLM's load plan, also tracing `detach`, by which a loader fills two shards from one tensor."""
    tracer = getattr(reload, "trace", None)
    views = getattr(tracer, "VIEW_OPS", None)
    with mock.patch.object(tracer, "VIEW_OPS", views | {torch.Tensor.detach}) if views else contextlib.nullcontext():
        return backports.plan_loads(model, headers)


def place(model: nn.Module, config: Any, checkpoint: Headers, schemes: dict[str, Scheme]) -> Placement:
    """Works out this worker's slices and where they go. Call it while the model is in checkpoint form."""
    dummy, in_blocks = internals.is_dummy(config), is_block_fp8(config)
    checkpoint = as_served(config, checkpoint)
    configs = config.model_config.hf_text_config, config.model_config.hf_config
    tied = any(getattr(own, "tie_word_embeddings", False) for own in configs)
    ignored = [name for name in checkpoint if name.rpartition(".")[2] in ZERO_POINTS]
    ignored += internals.deleted_zero_points(model, checkpoint)
    derived = {name for name in checkpoint if in_blocks and name.endswith(SCALE_SUFFIX)}.union(ignored)
    # The first trace shows what the live model makes of each tensor; the second places the tensors in that form.
    headers = {name: header for name, header in checkpoint.items() if name not in derived}
    try:
        first_plan = trace(model, headers)
    except RuntimeError as error:
        raise InputError(f"vLLM cannot load the checkpoint's tensors: {error}. Does config.json match them?") from error
    quantized = {}
    for name, entry in first_plan.entries.items():
        if entry.writes and entry.dtype.is_floating_point:
            dtypes = {live.dtype for _, live in first_plan.get_dest(name)}
            headers[name] = meta_tensor(entry.shape, max(dtypes, key=lambda dtype: dtype.itemsize))
            if FP8 in dtypes and in_blocks:
                quantized[name] = entry, schemes[entry.writes[0].module]
            elif FP8 in dtypes and len(entry.shape) > 2 and is_unquantized(checkpoint[name].dtype):
                raise UnsupportedError(
                    f"ckptsync cannot quantize the stacked experts of {name} in this format. {_LEAVE_UNQUANTIZED}"
                )
    alignment.check_blocks(model, quantized)
    refined = set()
    for name, (entry, scheme) in quantized.items():
        if internals.live_block(model.get_submodule(entry.writes[0].module), scheme.block) != scheme.block:
            refined.add(name)
        else:
            headers[name + SCALE_SUFFIX] = meta_tensor(scheme.grid(entry.shape), torch.float32)
    own_scales, foreign_scales = _absent_kv_scales(model, first_plan)
    headers |= own_scales | ({} if in_blocks else absent_scales(model, checkpoint, first_plan))
    plan = trace(model, headers)
    formats, calibrated = live_formats(model, config, headers, plan), input_scales(headers)
    formats |= {name: BlockFp8.of(name, scheme) for name, (_, scheme) in quantized.items()}

    def slice_of(entry: Any, box: Box) -> Slice:
        if entry.name in calibrated:  # untraced, it would keep the checkpoint's dtype, which may round a source's
            return Slice(entry.name, entry.shape, box, dtype_name(torch.float32), role="input_scale")
        form = formats[entry.name].short() if entry.name in formats else None
        return Slice(entry.name, entry.shape, box, dtype_name(entry.dtype), short_format=form)

    copies, cutouts, untraced = [], [], []
    for name, entry in plan.entries.items():
        if in_blocks and name.endswith(SCALE_SUFFIX):
            continue
        if entry.writes is None:
            untraced.append(slice_of(entry, whole(entry.shape)))
        elif name in refined:
            scheme = quantized[name][1]
            for write, (box, live) in zip(entry.writes, plan.get_dest(name), strict=True):
                piece = slice_of(entry, narrow.enclosing(box, entry.shape, scheme))
                cutout = narrow.Cutout(piece, write)
                cutouts.append(cutout)
                copies.append(PlacedCopy(piece, cutout.values, live, write.module, write.tensor))
        elif entry.writes:
            copies += _copies(model, plan, name, slice_of)
        else:
            ignored.append(name)
    reordered = _reordered(model, untraced, copies)
    copies += reordered
    reordered_names = {copy.piece.name for copy in reordered}
    untraced = [widened(model, piece) for piece in untraced if piece.name not in reordered_names]
    untraced.sort(key=lambda piece: piece.name)  # where several write one place, the last wins, as at a cold start
    fine_scales = narrow.fine_scales(model, cutouts)
    through_loaders = _load_stand_ins(model, untraced)
    destinations = [copy.live for copy in copies] + [fine.live for fine in fine_scales]
    _check_covered(model, destinations, through_loaders, untraced, dummy)
    aliases = _aliases(model, copies)
    if tied and get_pp_group().is_last_rank:
        aliases |= _absent_head(model, copies, untraced)
    aliases |= {a + SCALE_SUFFIX: name + SCALE_SUFFIX for a, name in aliases.items() if name in quantized}
    placed = (own for copy in copies for own in (copy.piece.stored if copy.piece.scheme else [copy.piece]))
    slices = dict.fromkeys([*placed, *untraced])
    ignored += [*foreign_scales, *(_foreign_heads(model) if tied else ())]
    unused = tuple(dict.fromkeys(canonical(name) for name in ignored if name not in aliases))
    computed = _computed(model, through_loaders) if untraced else []
    return Placement(Layout(tuple(slices), aliases, unused), copies, fine_scales, untraced, computed)


def checkpoint_forms(model: nn.Module, placement: Placement) -> Forms:
    """Returns the tensors that a reload writes, except kv scales. The model must be in checkpoint form."""
    parts: list[PlacedCopy | narrow.FineScales] = [*placement.copies, *placement.fine_scales]
    places = dict.fromkeys([*((part.module, part.tensor) for part in parts), *(placement.computed or ())])
    owners = {module: model.get_submodule(module) for module, _ in places}
    return {(m, name): getattr(owners[m], name).data for m, name in places if not is_kv_scale(owners[m], name)}


def _absent_kv_scales(model: nn.Module, first_plan: Any) -> tuple[Headers, list[str]]:
    """Finds the kv scales that a trainer may send although the start-up checkpoint lacks them.

    Returns the headers of this worker's, and the names of those of other pipeline stages.
    """
    loaded = [name for name, entry in first_plan.entries.items() if entry.writes]
    names = scale_names_to_try(model, loaded)
    foreign = scale_names_to_try(model, [name for name, entry in first_plan.entries.items() if entry.writes == ()])
    try:
        plan = trace(model, dict.fromkeys(names, meta_tensor((), torch.float32)))
    except RuntimeError:  # the model names its attention layers otherwise, so such scales are refused as unknown
        return {}, []
    return {name: meta_tensor((), plan.get_dest(name)[0][1].dtype) for name in names if plan.get_dest(name)}, foreign


def _copies(model: nn.Module, plan: Any, name: str, slice_of: Callable[[Any, Box], Slice]) -> list[PlacedCopy]:
    entry, copies = plan.entries[name], []
    for number, (write, (box, live)) in enumerate(zip(entry.writes, plan.get_dest(name), strict=True)):
        if is_kv_scale(model.get_submodule(write.module), write.tensor):
            piece = Slice(canonical(name), (), (), dtype_name(live.dtype), role="kv_scale")
        else:
            piece = slice_of(entry, box)
        copies.append(PlacedCopy(piece, piece.values, live, write.module, write.tensor))
        if piece.scheme:
            writes = plan.entries[name + SCALE_SUFFIX].writes or ()
            scales = writes[number] if len(writes) == len(entry.writes) else None
            alignment.check_scales(model, piece, write, scales)
            grid, (_, live) = piece.stored[1], plan.get_dest(name + SCALE_SUFFIX)[number]
            copies.append(PlacedCopy(grid, grid.values, live, writes[number].module, writes[number].tensor))
    return copies


def _reordered(model: nn.Module, untraced: list[Slice], traced: list[PlacedCopy]) -> list[PlacedCopy]:
    """Returns copies for untraced tensors whose rows are only reordered, if copies then fill their whole parameter."""
    with internals.update_in_progress():
        found = [find_rows(model, piece) for piece in untraced]
    copies = [PlacedCopy(own.piece, own.piece.values, own.live, own.module, own.tensor) for own in found if own]
    written: Counter[Place] = Counter()
    for copy in (*traced, *copies):
        written[copy.module, copy.tensor] += copy.live.nbytes
    return [c for c in copies if written[c.module, c.tensor] == getattr(model.get_submodule(c.module), c.tensor).nbytes]


def _aliases(model: nn.Module, copies: list[PlacedCopy]) -> dict[str, str]:
    """Maps the name of a tied output head to its embedding's. Trainers send the head, and most checkpoints lack it."""
    sources = {(copy.module, copy.tensor): copy.piece.name for copy in copies}
    tables = {name: m.weight for name, m in model.named_modules() if isinstance(m, VocabParallelEmbedding)}
    filled = {id(weight): sources[name, "weight"] for name, weight in tables.items() if (name, "weight") in sources}
    aliases = {}
    for name, weight in tables.items():
        if (name, "weight") not in sources and id(weight) in filled:
            aliases[f"{name}.weight"] = filled[id(weight)]
            if name.endswith(".lm_head"):  # transformers keeps a multimodal model's head at the top
                aliases["lm_head.weight"] = filled[id(weight)]
    return aliases


def _absent_head(model: nn.Module, copies: list[PlacedCopy], untraced: list[Slice]) -> dict[str, str]:
    """Returns the alias for a tied model that has no head, and computes its logits with its embedding."""
    tables = {name: module for name, module in model.named_modules() if isinstance(module, VocabParallelEmbedding)}
    names = [piece.name for piece in (*(copy.piece for copy in copies), *untraced)]
    has_head = any(isinstance(table, ParallelLMHead) for table in tables.values())
    embeddings = [copy.piece.name for copy in copies if copy.module in tables and copy.tensor == "weight"]
    if has_head or any(name.endswith("lm_head.weight") for name in names) or not embeddings:
        return {}
    return {"lm_head.weight": min(embeddings, key=lambda name: ("embed_tokens." not in name, len(name)))}


def _foreign_heads(model: nn.Module) -> list[str]:
    """Returns the names of a tied output head, if another pipeline stage holds it."""
    if get_pp_group().is_last_rank:
        return []
    nested = (f"{name}.weight" for name, _ in model.named_modules() if name.endswith(".lm_head"))
    return ["lm_head.weight", *nested]


def _load_stand_ins(model: Any, untraced: list[Slice]) -> set[str]:
    """Loads ones for the untraced tensors, and returns the names that vLLM reports as filled, if any."""
    for scales in internals.expert_input_scales(model):
        scales.fill_(1)
    stand_ins = ((piece.name, torch.ones(piece.shape, dtype=piece.torch_dtype)) for piece in untraced)
    return set((model.load_weights(stand_ins) if untraced else None) or ())


def _computed(model: nn.Module, names: set[str]) -> list[Place] | None:
    """Returns the places of these names, or None if they cannot tell a patch what the loaders compute."""
    known = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    places = [name.rpartition(".")[::2] for name in sorted(names)]
    if not names or not names <= known.keys() or any(is_kv_scale(model.get_submodule(m), t) for m, t in places):
        return None
    return places


def _check_covered(
    model: nn.Module, destinations: list[torch.Tensor], through_loaders: set[str], untraced: list[Slice], dummy: bool
) -> None:
    """Raises unless the checkpoint fills every parameter. A reload's post-processing would spoil any other."""
    written: Counter[int] = Counter()
    for live in destinations:
        written[storage_of(live)] += live.nbytes
    passes_fp8 = any(piece.format and piece.torch_dtype == FP8 for piece in untraced)

    for name, tensor in loadable_tensors(model):
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        is_kv = is_kv_scale(module, attribute.removeprefix("_")) or attribute in ZERO_POINTS
        if is_kv or internals.is_unused_input_scale(module, name) or not internals.is_from_checkpoint(tensor):
            continue
        if name in through_loaders:
            if tensor.dtype == FP8 and not passes_fp8:
                raise UnsupportedError(
                    f"vLLM's loader computes {name} from the checkpoint, which ckptsync cannot do in FP8 yet. "
                    f"{_LEAVE_UNQUANTIZED}"
                )
            continue
        got = written[storage_of(tensor)]
        padded = isinstance(module, VocabParallelEmbedding) or internals.is_zeroed_by_reload(tensor)
        constant = not isinstance(tensor, nn.Parameter) and not (dummy and tensor.is_floating_point())
        if got < tensor.nbytes and not (padded and got) and not constant and not internals.holds_only_padding(module):
            if is_input_scale(name):
                raise InputError(
                    f"The config asks for static activation scales, but the checkpoint lacks some for {name}, and "
                    "ckptsync does not invent them. Serve a calibrated checkpoint, or one with dynamic activations."
                )
            raise InputError(
                f"The checkpoint fills {got} of the {tensor.nbytes} bytes of {name}. A tensor or a whole file is "
                "missing, or config.json is another model's."
            )
