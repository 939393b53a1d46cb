"""Finding each parameter of a trainer among the served tensors, by the names that `publish` would give it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.scheme import FLOATS
from ckptsync.match import operators
from ckptsync.match.adapted import Adapted
from ckptsync.match.parameter import Inputs, MatchedParameter
from ckptsync.source.adapters import peft_bases
from ckptsync.source.catalog import Catalog
from ckptsync.source.factors import is_factor
from ckptsync.source.fit import Fit
from ckptsync.source.named import Named
from ckptsync.source.names import without_torch_wrappers, without_wrappers
from ckptsync.source.naming import traced
from ckptsync.source.read import read, stream
from ckptsync.weights.layout import Arithmetic, layer_of
from ckptsync.weights.slice import Slice

_WEIGHTS_ONLY = "Leave out activations=True to match the weights alone."


class _Found(NamedTuple):
    """A tensor of the trainer, and the served tensors that it becomes."""

    named: Named
    names: list[str]  # served: one, or those of a stack's matrices in their order
    transposed: bool


def find_parameters(
    model: nn.Module, catalog: Catalog, ignore: Iterable[str], activations: bool
) -> list[MatchedParameter]:
    """The parameters that the replicas may hold with other values. All ranks must call it together."""
    places, adapted = _places(model), _adapted(model, catalog)
    parameters, by_name = dict[tuple[nn.Module, str], MatchedParameter](), dict[str, MatchedParameter]()
    names: dict[MatchedParameter, list[str]] = {}
    for found in _served_names(model, catalog, ignore):
        name, piece = found.named.name, _piece(found, catalog)
        if not piece.is_weight and (piece.format or piece.torch_dtype not in FLOATS or found.named.buffer):
            continue
        owners = places.get(_plain(name), [])
        if not owners and piece.is_weight:
            raise UnsupportedError(f"{name} is served quantized, but is no parameter of a module. Make it one.")
        inputs = _inputs(found, piece, catalog, activations) if piece.is_weight else None
        for module, attribute in owners:
            parameter = MatchedParameter(
                name=name,
                module=module,
                attribute=attribute,
                shape=tuple(found.named.tensor.shape),
                master=found.named.tensor.dtype,
                description=operators.describe(piece),
                rounding=piece.format.rounded_to if piece.format else piece.torch_dtype,
                is_quantized=piece.is_weight,
                transposed=found.transposed,
                inputs=inputs,
                adapted=[layer for layer in adapted.get(module, ()) if attribute in layer.attributes],
            )
            first = parameters.setdefault((module, attribute), parameter)
            if (first.description, first.inputs) != (parameter.description, inputs):
                raise UnsupportedError(f"{name} and {first.name} are one layer, but are served in two formats.")
            names[first] = found.names
            by_name.update(dict.fromkeys(found.names, first))
    for parameter in parameters.values():
        _link_statistics(parameter, names, by_name, catalog)
    return [parameter for parameter in parameters.values() if not parameter.is_served_as_it_is]


def _plain(name: str) -> str:
    return without_wrappers(name).replace("original_module.", "")


def _places(model: nn.Module) -> dict[str, list[tuple[nn.Module, str]]]:
    """The modules and attributes behind each parameter's name. peft keeps several copies of a module that it trains."""
    places = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in module._parameters.items():
            if tensor is not None:
                places[_plain(f"{path}.{attribute}".removeprefix("."))].append((module, attribute))
    return places


def _adapted(model: nn.Module, catalog: Catalog) -> dict[nn.Module, list[Adapted]]:
    """The LoRA layers that `publish` merges, by their base layer."""
    if catalog.slots:  # such replicas merge nothing, so peft's own forward pass is right for them
        return {}
    found = defaultdict(list)
    for path, module in model.named_modules():
        path = without_torch_wrappers(f"{path}.")
        if "LoraLayer" in peft_bases(type(module)) and f"{path}base_layer.weight" not in catalog.names:
            layer = Adapted(path, module)
            found[layer.layer.get_base_layer()].append(layer)
    return found


def _served_names(model: nn.Module, catalog: Catalog, ignore: Iterable[str]) -> Iterable[_Found]:
    found: dict[str, _Found] = {}
    stand_ins = map(_stand_in, list(read(stream(model, ignore), catalog)))
    for named, shard in traced(stand_ins, True, Fit(catalog), {}):
        catalog.check_shape(shard.name, shard.shape)
        if shard.name in catalog.wanted and named.tensor.dtype in FLOATS and not is_factor(shard.name, catalog.slots):
            transposed = named.tensor.dim() == 3 and shard.tensor.stride() == (0, 1)
            found.setdefault(named.name, _Found(named, [], transposed)).names.append(shard.name)
    return found.values()


def _stand_in(named: Named) -> Named:
    """A tensor of the same shape and dtype that takes next to no memory, and is whole on every rank.

    A stack's strides show whether a view of it is transposed.
    """
    if named.place:
        raise UnsupportedError(f"{named.name} is partitioned, as by ZeRO-3, which match cannot do. Shard with FSDP2.")
    shape = named.tensor.shape
    strides = (0, 1, 0) if len(shape) == 3 else (0,) * len(shape)
    memory = torch.empty(shape[1] if len(shape) == 3 else 1, dtype=named.tensor.dtype, device="cpu")
    return named._replace(tensor=memory.as_strided(shape, strides), adapters=(), fault=None)


def _piece(found: _Found, catalog: Catalog) -> Slice:
    """One slice that stands for all that the replicas hold of a parameter."""
    pieces = [piece for name in found.names for piece in catalog.wanted[name]]
    if len(set(map(operators.describe, pieces))) > 1:
        raise UnsupportedError(
            f"{found.named.name} is served in more than one format, by different replicas or from expert to expert, "
            "and a trainer can match only one. Serve it in one."
        )
    piece = pieces[0]
    if len(found.names) * torch.Size(piece.shape).numel() != found.named.tensor.numel():
        raise InputError(f"The replicas hold only some of the experts in {found.named.name}. Wait for all workers.")
    return piece


def _arithmetic(found: _Found, catalog: Catalog) -> Iterator[Arithmetic]:
    layer = layer_of(found.names[0])
    return (layout.arithmetic[layer] for layout in catalog.layouts.values() if layer in layout.arithmetic)


def _inputs(found: _Found, piece: Slice, catalog: Catalog, activations: bool) -> Inputs | None:
    """How to round a weight's inputs, if at all. It also refuses a kernel that no trainer can match."""
    name, kernels = found.named.name, set(_arithmetic(found, catalog))
    if any(kernel.requantizes for kernel in kernels):
        raise UnsupportedError(
            f"The replicas' kernel quantizes {name} a second time, so it does not compute with the published values. "
            "Serve the model in block FP8."
        )
    if not (activations and kernels):
        return None
    if how := max(kernel.otherwise for kernel in kernels):
        raise UnsupportedError(f"The replicas round the inputs of {name} {how}, which match cannot do. {_WEIGHTS_ONLY}")
    widths = {own.extent[-1] for own in catalog.wanted[found.names[0]]}  # a worker scales only the inputs that it has
    ways = {(width if kernel.group == 0 else kernel.group, kernel.ue8m0) for kernel in kernels for width in widths}
    if len(ways) > 1:
        raise UnsupportedError(f"The replicas differ in how they round the inputs of {name}. {_WEIGHTS_ONLY}")
    [(group, ue8m0)] = ways
    assert piece.format
    return Inputs(piece.shape[-1], group, ue8m0, piece.format.rounded_to) if group else None


def _link_statistics(
    parameter: MatchedParameter,
    names: dict[MatchedParameter, list[str]],
    by_name: dict[str, MatchedParameter],
    catalog: Catalog,
) -> None:
    """If its format has statistics, notes the parameters that they are measured over."""
    piece = catalog.wanted[names[parameter][0]][0]
    if not (piece.format and piece.format.statistics(piece.shape) is not None):
        return
    if absent := [name for name in piece.format.fused if name not in by_name]:
        raise InputError(f"{parameter.name} shares its scale with {absent[0]}, which the model lacks or ignore= names.")
    others = [by_name[name] for name in piece.format.fused if name not in names[parameter]]
    parameter.measured_with, parameter.shares_statistics = (
        list(dict.fromkeys([parameter, *others])),
        bool(piece.format.fused),
    )
    experts = parameter.shape[0] if len(parameter.shape) == 3 else 1

    def of_expert(other: MatchedParameter, expert: int) -> list[str]:
        parts = len(names[other]) // experts
        return names[other][expert * parts : (expert + 1) * parts]

    for expert in range(experts):
        sharing = {name for other in parameter.measured_with for name in of_expert(other, expert)}
        for name in of_expert(parameter, expert):
            fused = {other for form in catalog.formats[name] for other in form.fused}
            if fused != (sharing if parameter.shares_statistics else set()):
                raise UnsupportedError(
                    f"{name} shares its scale with {', '.join(sorted(fused))}, which match cannot do."
                )
