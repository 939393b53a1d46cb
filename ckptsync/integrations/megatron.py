"""A Megatron-Core model as a source, through Megatron-Bridge 0.8. It imports neither.

The bridge's `iter_local_hf_params` gives views of a rank's own memory under Hugging Face names: MLPs, experts, and
most other tensors. `export_hf_weights` gathers the rest, such as the fused q, k and v, within a pipeline stage.
"""

import dataclasses
import inspect
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ckptsync.device.storage import PLAIN, check_memory
from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.base import Shape
from ckptsync.source.modules import Tree
from ckptsync.source.read import Collector
from ckptsync.source.shard import Shard
from ckptsync.weights.slice import index

Task = Any  # the bridge's `WeightConversionTask`: one Megatron tensor, and how it maps to Hugging Face's

BLOCK_ROWS = 128  # a gathered matrix is divided at multiples of this, so that ranks seldom cut an FP8 block
# These export a layer's experts as one stack, which is too large to compare with. No bridge gets to change that stack.
_STACKING = ("FusedExpertMapping", "FusedGatedExpertMapping")
_NUMBER = re.compile(r"(?:(?<=\.)|(?<=weight)|(?<=bias))\d+")  # of a layer or an expert


class _View(NamedTuple):
    """Rows of a Megatron tensor that are a shard of a Hugging Face one. It holds no memory, which may move."""

    name: str
    rows: slice
    shape: Shape
    offset: Shape

    def shard(self, weight: torch.Tensor) -> Shard:
        return Shard(weight[self.rows], self.shape, self.offset)

    def cut_to(self, rows: int) -> "_View":
        """For a tensor that has only so many rows, the rest being padding."""
        stop = min(self.rows.stop, self.rows.start + max(rows - self.offset[0], 0))
        return self._replace(rows=slice(self.rows.start, stop), shape=(min(rows, self.shape[0]), *self.shape[1:]))


class MegatronSource(Collector):
    """A Megatron model to give to `publish`, which reads its current weights each time. Make it once, on every rank.

    `bridge` is the model's `AutoBridge`, and `model` this rank's model or list of chunks, with any LoRA applied.
    """

    @torch.no_grad()
    def __init__(self, bridge: Any, model: nn.Module | list[nn.Module]) -> None:
        _check_bridge(bridge)
        self._bridge, self._chunks = bridge, model if isinstance(model, list) else [model]
        self._modules = self._list_modules()
        everywhere = bridge.get_conversion_tasks(self._chunks)
        _check_lora(everywhere)
        tasks = [_refreshed(task) for task in everywhere if task.param_weight is not None]
        offers = [(task, _views(bridge, task)) for task in map(_unquantized, tasks)]
        proven = self._prove([(task, views) for task, views in offers if views])
        self._local: list[tuple[Task, list[_View]]] = []
        self._gathered: list[Task] = []
        for task, views in offers:
            rows = proven.get(_kind(task)) if views else None
            if rows:
                self._local.append((task, [view.cut_to(own) for view, own in zip(views, rows, strict=True)]))
            else:
                self._gathered.append(task)

    @torch.no_grad()
    def collect(self) -> list[tuple[str, torch.Tensor | Shard]]:
        """This rank's views, and a copy of its share of what has to be gathered."""
        if self._list_modules() != self._modules:
            raise InputError(
                "The Megatron model has other modules than when its MegatronSource was made, as after adding LoRA. "
                "Make a new one on every rank."
            )
        pairs: list[tuple[str, torch.Tensor | Shard]] = []
        for task, views in self._local:
            weight = _refreshed(task).param_weight
            pairs += [(view.name, view.shard(weight)) for view in views]
        for task, name, tensor in self._export(list(map(_refreshed, self._gathered))):
            if task is None or tensor.dim() < 2:
                pairs.append((name, tensor))
            elif share := _share_of(name, tensor, task.mapping):
                pairs.append((name, share))
            del tensor  # before the next is gathered
        return pairs

    def _list_modules(self) -> list[list[nn.Module]]:
        return [Tree(chunk).modules for chunk in self._chunks]

    def _export(self, tasks: list[Task]) -> Iterator[tuple[Task | None, str, torch.Tensor]]:
        """Whole tensors, each with its task unless it comes from the checkpoint. All stages must call it together."""
        by_name = {task.param_name: task for task in tasks}
        for name, tensor, origins in self._bridge.export_hf_weights(
            self._chunks,
            show_progress=False,
            conversion_tasks=tasks,
            with_megatron_names=True,
            current_pp_stage_only=True,
        ):
            yield by_name[origins[0]] if origins else None, name, tensor
            del tensor

    def _prove(self, offers: list[tuple[Task, list[_View]]]) -> dict[object, list[int]]:
        """The kinds of task whose views hold what the export would give, with the rows of each exported tensor.

        The bridge also offers views of tensors that a model's own export goes on to change or to copy. So one task of
        each kind is exported, with random values.
        """
        proven, firsts = dict[object, list[int]](), dict[object, tuple[Task, list[_View]]]()
        for task, views in offers:
            if type(task.mapping).__name__ in _STACKING:
                proven[_kind(task)] = [view.shape[0] for view in views]
            elif not getattr(task.mapping, "is_grouped_export", False):
                firsts.setdefault(_kind(task), (task, views))
        probes = [(_with_random_values(task), views) for task, views in firsts.values()]
        expected = {view.name: (view, probe.param_weight) for probe, views in probes for view in views}

        rows: dict[str, int] = {}  # of the tensors that were as expected
        exported: dict[str, set[str]] = defaultdict(set)  # by task, without numbers: other ranks' experts come too
        for task, name, tensor in self._export([probe for probe, _ in probes]):
            if task is not None:
                exported[task.param_name].add(_NUMBER.sub("", name))
            if name in expected and _has_view(tensor, *expected[name]):
                rows[name] = len(tensor)
            del tensor
        for probe, views in probes:
            names = [view.name for view in views]
            has_no_others = exported[probe.param_name] == {_NUMBER.sub("", name) for name in names}
            if _on_all_ranks(has_no_others and all(name in rows for name in names), probe):
                proven[_kind(probe)] = [rows[name] for name in names]
        return proven


def _check_bridge(bridge: Any) -> None:
    if not hasattr(bridge, "export_hf_weights"):
        raise InputError(f"bridge must be Megatron-Bridge's AutoBridge, not a {type(bridge).__name__}.")
    options = inspect.signature(bridge.export_hf_weights).parameters
    if not hasattr(bridge, "iter_local_hf_params") or "current_pp_stage_only" not in options:
        raise UnsupportedError(
            "This Megatron-Bridge cannot give a rank's own shards. Install megatron-bridge 0.8 or later, or publish "
            "bridge.export_hf_weights(model), which gathers every tensor."
        )


def _check_lora(tasks: list[Task]) -> None:
    """Refuses LoRA that Megatron-Bridge 0.8 merges wrongly: it adds one rank's adapters to other ranks' experts."""
    for task in tasks:
        name = task.global_param_name
        if ".local_experts." in name and "to_wrap." in name and task.mapping.ep_size > 1:
            raise UnsupportedError(
                f"{name} has LoRA, which Megatron-Bridge cannot merge into ungrouped experts under expert parallelism. "
                "Set moe_grouped_gemm=True, or leave the experts out of target_modules."
            )


def _unquantized(task: Task) -> Task:
    """Unless a task names a dtype, some bridges quantize a matrix as their checkpoint has it."""
    weight = task.param_weight
    is_matrix = weight.dim() > 1 and weight.is_floating_point()
    return dataclasses.replace(task, weight_dtype=weight.dtype) if is_matrix else task


def _refreshed(task: Task) -> Task:
    """The task with the tensor that its module holds now. Moving a model replaces its buffers."""
    weight = getattr(task.megatron_module, task.param_name.rpartition(".")[2])
    if type(weight) in PLAIN:  # the bridge would read through freed memory
        check_memory(task.global_param_name, weight)
    return task if weight is task.param_weight else dataclasses.replace(task, param_weight=weight)


def _kind(task: Task) -> object:
    """What the tasks for one tensor of all layers and experts have in common."""
    name = _NUMBER.sub("", task.global_param_name)
    return name, type(task.mapping), type(task.megatron_module), task.param_weight.shape


def _views(bridge: Any, task: Task) -> list[_View]:
    """The bridge's views of a tensor. There are none if it must convert the tensor, or merge LoRA into it."""
    weight, views = task.param_weight, []
    if "to_wrap." in task.global_param_name or task.export_hook or not (weight.dim() and weight.numel()):
        return []
    try:
        params = list(bridge.iter_local_hf_params([task]))
    except ValueError:
        return []
    for param in params:
        start = (param.weight.storage_offset() - weight.storage_offset()) // weight.stride(0)
        rows, offset = slice(start, start + len(param.weight)), [0] * weight.dim()
        if not weight[rows].is_set_to(param.weight):
            return []
        if param.shard_dim is not None:
            offset[param.shard_dim] = task.mapping.tp_rank * param.weight.shape[param.shard_dim]
        views.append(_View(param.name, rows, tuple(param.global_weight_shape), tuple(offset)))
    return views


def _has_view(exported: torch.Tensor, view: _View, weight: torch.Tensor) -> bool:
    """Whether a view of `weight` equals its box of the exported tensor, which lacks a vocabulary's padding."""
    shard = view.cut_to(len(exported) if exported.dim() else 0).shard(weight)
    return exported.shape == shard.shape and all(
        torch.equal(exported[index(box)].to(values.device), values) for box, values in shard.views(view.name)
    )


def _with_random_values(task: Task) -> Task:
    weight = task.param_weight
    generator = torch.Generator(weight.device).manual_seed(dist.get_rank())  # which leaves the trainer's own alone
    return dataclasses.replace(task, param_weight=torch.empty_like(weight).normal_(generator=generator))


def _on_all_ranks(is_true: bool, task: Task) -> bool:
    """Whether it is true on all the ranks that would gather the task's tensor together."""
    vote, mapping = torch.tensor([int(is_true)], device=task.param_weight.device), task.mapping
    if mapping.tp_size > 1:
        dist.all_reduce(vote, dist.ReduceOp.MIN, mapping.tp_group)
    if mapping.is_expert and mapping.ep_size > 1:
        dist.all_reduce(vote, dist.ReduceOp.MIN, mapping.ep_group)
    return bool(vote)


def _share_of(name: str, tensor: torch.Tensor, mapping: Any) -> Shard | None:
    """This rank's rows of a tensor that several ranks have gathered. They are copied, so that the rest can be freed."""
    rank, ranks = mapping.tp_rank, mapping.tp_size
    if mapping.is_expert:
        rank, ranks = rank * mapping.ep_size + mapping.ep_rank, ranks * mapping.ep_size
    turn = (rank + zlib.crc32(name.encode())) % ranks  # so that small tensors do not all fall to the same ranks
    unit = BLOCK_ROWS if tensor.dim() == 2 else 1
    units = -(-len(tensor) // unit)
    start, stop = (units * at // ranks * unit for at in (turn, turn + 1))
    if start == stop:
        return None
    rows = tensor[start:stop].clone() if ranks > 1 else tensor
    return Shard(rows, tensor.shape, (start, *[0] * (tensor.dim() - 1)))
