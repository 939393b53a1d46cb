"""The layout of a plain `nn.Module` in checkpoint form."""

import torch
from torch import nn

from ckptsync.checkpoint.layers import input_scales, quantized_layers
from ckptsync.checkpoint.names import fused_by_name
from ckptsync.device.storage import check_memory, reach
from ckptsync.errors import InputError
from ckptsync.formats.base import Format
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.choices import Fuser, joined, recognize
from ckptsync.formats.scaled_fp8 import PER_CHANNEL, PER_TENSOR, Method, ScaledFp8, Scaling
from ckptsync.formats.scheme import FP8, SCALE_SUFFIX, ScaleFormat, Scheme, rounding_for
from ckptsync.source.configs import accepting, module_settings
from ckptsync.source.ignore import Ignore
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Role, Slice, dtype_name, whole

State = dict[str, torch.Tensor]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + reach(tensor)


def state_of(model: nn.Module, fills_meta: bool = False) -> State:
    """A module's tensors by name. With `fills_meta`, meta tensors get host memory, which is free while untouched."""
    state = {name: t for name, t in model.state_dict(keep_vars=True).items() if not name.endswith("_extra_state")}
    if fills_meta:
        filled = {id(t): torch.empty_like(t, device="cpu") for t in state.values() if t.is_meta}
        state = {name: filled.get(id(tensor), tensor) for name, tensor in state.items()}
    for name, tensor in state.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device. Give the module memory first, with to_empty().")
        check_memory(name, tensor)
    return {name: tensor.detach() for name, tensor in state.items()}


def _sort_out_sharing(state: State, parameters: set[str]) -> tuple[State, dict[str, str], list[str]]:
    """Returns the tensors to write, the tied names, and the names to ignore: empty tensors, and views of others."""
    own, aliases, ignored = {}, {}, []
    storages: dict[tuple[torch.device, int], list[str]] = {}
    for name in sorted(state, key=lambda name: (name not in parameters, -state[name].nbytes)):
        tensor = state[name]
        if tensor.numel() == 0:
            ignored.append(name)
            continue
        neighbours = storages.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), [])
        start, end = _span(tensor)
        for other in neighbours:
            other_start, other_end = _span(state[other])
            if name in parameters and tensor.is_set_to(state[other]) and tensor.dtype == state[other].dtype:
                aliases[name] = other
                break
            if other_end - other_start == state[other].nbytes and other_start <= start and end <= other_end:
                ignored.append(name)
                break
        else:
            neighbours.append(name)
            own[name] = tensor
    return {name: own[name] for name in state if name in own}, aliases, ignored


def _check_scales(name: str, state: State, scheme: Scheme) -> None:
    weight, scales = state[name], state.get(name + SCALE_SUFFIX)
    if scales is None or weight.dim() < 2:
        raise InputError(
            f"{name} is FP8, so it must be a matrix with {name}{SCALE_SUFFIX} or {name}_scale beside it in the "
            "state dict."
        )
    grid, (height, width) = scheme.grid(weight.shape), scheme.block
    if scales.shape != grid or scales.dtype != torch.float32:
        raise InputError(
            f"{name}{SCALE_SUFFIX} is {scales.dtype} of shape {list(scales.shape)}, but {height}x{width} blocks need "
            f"float32 of shape {list(grid)}. Pass the module's block size to attach() as block=."
        )


def _scaling(weight: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> Scaling | None:
    """The scaling that the shape of `scales` implies, or None. Scales in 16 bits are taken for llm-compressor's."""
    if weight.dtype != FP8 or weight.dim() != 2 or scales.dtype not in (torch.float32, getattr(torch, scheme.rounding)):
        return None
    method: Method = "plain" if scales.dtype == torch.float32 else "compressed-tensors"
    shape = tuple(scales.shape)
    if shape in ((), (1,)):
        return Scaling(PER_TENSOR, scheme.rounding, method)
    if shape in ((len(weight),), (len(weight), 1)):
        return Scaling(PER_CHANNEL, scheme.rounding, method)
    return Scaling(scheme.block, scheme.rounding, method) if shape == scheme.grid(weight.shape) else None


def other_formats(state: State, scheme: Scheme, fuser: Fuser = fused_by_name) -> dict[str, Format]:
    """The format of each tensor of the quantized layers that are not in block FP8."""
    forms: dict[str, Format] = {}
    for weight, names in quantized_layers(state).items():
        if weight + SCALE_SUFFIX not in names:
            is_pair = names == (weight, f"{weight}_scale")
            if is_pair and (scaling := _scaling(state[weight], state[names[1]], scheme)):
                forms[weight] = ScaledFp8(weight, names, scaling=scaling)
            else:
                forms[weight] = recognize(weight, names, state, scheme.rounding) or Format(weight, names)
    return {name: form.short() for form in joined(forms, fuser).values() for name in form.tensors}


def module_layout(model: nn.Module, state: State, block: tuple[int, int], scale: ScaleFormat) -> tuple[Layout, State]:
    """A module's layout, and the tensors of `state` that a sync writes."""
    state = state.copy()
    for name in state:
        if name.endswith(SCALE_SUFFIX) and getattr(state.get(name.removesuffix(SCALE_SUFFIX)), "dtype", FP8) != FP8:
            raise InputError(f"{name} stands beside a weight that is not float8_e4m3fn. Did .to() convert it?")
    dtypes = {tensor.dtype for tensor in state.values()}
    half = torch.float16 in dtypes and torch.bfloat16 not in dtypes
    scheme = Scheme(block, scale, rounding_for(torch.float16 if half else torch.bfloat16))
    formats = other_formats(state, scheme)
    quantized = [name for name, tensor in state.items() if tensor.dtype == FP8 and name not in formats]
    for name in quantized:
        _check_scales(name, state, scheme)
    scales = {name: state.pop(name + SCALE_SUFFIX) for name in quantized}

    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    own, aliases, ignored = _sort_out_sharing(state, parameters)
    if not own:
        raise InputError("The module has no parameter or persistent buffer to sync.")
    if shared := formats.keys() - own.keys():
        name = min(shared)
        raise InputError(f"{name} is empty, or shares its memory with another tensor. Give it memory of its own.")
    calibrated = input_scales(state)

    def role(name: str) -> Role:
        if name in calibrated:
            return "input_scale"
        return "weight" if name in parameters or name in scales or name in formats else "buffer"

    slices: list[Slice] = []
    for name, tensor in own.items():
        form = BlockFp8.of(name, scheme).short() if name in scales else formats.get(name)
        piece = Slice(name, tuple(tensor.shape), whole(tensor.shape), dtype_name(tensor.dtype), role(name), form)
        slices += piece.stored if piece.scheme else [piece]
    tied = {alias + SCALE_SUFFIX: name + SCALE_SUFFIX for alias, name in aliases.items() if name in scales}
    config = accepting(module_settings(model, Ignore()))
    empty = tuple(name for name in ignored if not state[name].numel())
    layout = Layout(tuple(slices), aliases | tied, tuple(ignored), config=config, empty=empty)

    # Tied weights may each have scales of their own.
    written = own | {name + SCALE_SUFFIX: tensor for name, tensor in scales.items()}
    names = (*(piece.name for piece in slices), *tied)
    return layout, {name: written[name] for name in names if name in written}
