"""A plain `nn.Module` in checkpoint form as a target."""

import bisect
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from ckptsync.checkpoint.layers import input_scales, quantized_layers
from ckptsync.device import selected
from ckptsync.device.arena import arena_for
from ckptsync.device.patch import can_patch, flat_bytes
from ckptsync.device.storage import check_memory, reach
from ckptsync.device.upload import Copy, Uploader
from ckptsync.engines.patcher import Patcher
from ckptsync.errors import InputError, ReplicaError, listed
from ckptsync.publish.sources.configs import accepting, module_settings
from ckptsync.publish.sources.ignore import Ignore
from ckptsync.quant.scaling import PER_CHANNEL, PER_TENSOR, Scaling
from ckptsync.quant.scheme import FP8, SCALE_SUFFIX, ScaleFormat, Scheme, rounding_for
from ckptsync.receive.mirror import Mirror
from ckptsync.receive.receiver import Plan
from ckptsync.wire.slices import Format, Needs, Role, Slice, dtype_name, whole

State = dict[str, torch.Tensor]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + reach(tensor)


def _state_of(model: nn.Module) -> State:
    state = {name: t for name, t in model.state_dict(keep_vars=True).items() if not name.endswith("_extra_state")}
    for name, tensor in state.items():
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device. Give the module memory first, with to_empty().")
        check_memory(name, tensor)
    return {name: tensor.detach() for name, tensor in state.items()}


class _Memory:
    """Where the module's tensors lay at first. Holding a tensor does not keep its storage from being resized."""

    def __init__(self, state: State) -> None:
        self._names, self._storages = list(state), [tensor.untyped_storage() for tensor in state.values()]
        self._first = self._now()

    def _now(self) -> tuple[list[int], list[int]]:
        kind = torch.UntypedStorage
        return list(map(kind.data_ptr, self._storages)), list(map(kind.nbytes, self._storages))

    def check(self) -> None:
        if (now := self._now()) != self._first:
            places = zip(self._names, zip(*now, strict=True), zip(*self._first, strict=True), strict=True)
            raise ReplicaError(
                f"The storage of {listed([name for name, new, old in places if new != old])} was freed or resized "
                "after the replica attached. Close the replica before offloading, and attach again afterwards."
            )


def _sort_out_sharing(state: State, parameters: set[str]) -> tuple[State, dict[str, str], list[str]]:
    """(tensors to write, tied names, names to ignore). A view of another tensor follows that tensor."""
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
    """The scales' shape tells what each covers. Where they have the model's dtype, llm-compressor's recipe fits."""
    if weight.dtype != FP8 or weight.dim() != 2 or scales.dtype not in (torch.float32, getattr(torch, scheme.rounding)):
        return None
    blocks = dict.fromkeys([(len(weight),), (len(weight), 1)], PER_CHANNEL) | dict.fromkeys([(), (1,)], PER_TENSOR)
    block = ({scheme.grid(weight.shape): scheme.block} | blocks).get(tuple(scales.shape))
    return block and Scaling(block, scheme.rounding, "plain" if scales.dtype == torch.float32 else "compressed-tensors")


def _formats(state: State, scheme: Scheme) -> dict[str, Format]:
    """By tensor, for the quantized layers that are not in `scheme`."""
    formats = {}
    for weight, names in quantized_layers(state).items():
        if weight + SCALE_SUFFIX not in names:
            is_pair = names == (weight, f"{weight}_scale")
            scaling = _scaling(state[weight], state[names[1]], scheme) if is_pair else None
            formats.update(dict.fromkeys(names, Format(weight, names, scaling).short()))
    return formats


class LiveModule:
    forward_rebinds = False
    stale: tuple[str, ...] = ()

    def __init__(self, model: nn.Module, block: tuple[int, int], scale: ScaleFormat) -> None:
        self.model = model
        state = _state_of(model)
        self._memory = _Memory(state)
        for name in state:
            if name.endswith(SCALE_SUFFIX) and getattr(state.get(name.removesuffix(SCALE_SUFFIX)), "dtype", FP8) != FP8:
                raise InputError(f"{name} stands beside a weight that is not float8_e4m3fn. Did .to() convert it?")
        dtypes = {tensor.dtype for tensor in state.values()}
        half = torch.float16 in dtypes and torch.bfloat16 not in dtypes
        scheme = Scheme(block, scale, rounding_for(torch.float16 if half else torch.bfloat16))
        formats = _formats(state, scheme)
        quantized = [name for name, tensor in state.items() if tensor.dtype == FP8 and name not in formats]
        for name in quantized:
            _check_scales(name, state, scheme)
        scales = {name: state.pop(name + SCALE_SUFFIX) for name in quantized}

        parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        own, aliases, ignored = _sort_out_sharing(state, parameters)
        if not own:
            raise InputError("The module has no parameter or persistent buffer to sync.")
        for name in sorted(formats.keys() - own.keys()):
            raise InputError(f"{name} is empty, or shares its memory with another tensor. Give it memory of its own.")
        calibrated = input_scales(state)

        def role(name: str) -> Role:
            if name in calibrated:
                return "input_scale"
            return "weight" if name in parameters or name in scales or name in formats else "buffer"

        slices = [
            Slice(
                name,
                tuple(tensor.shape),
                whole(tensor.shape),
                dtype_name(tensor.dtype),
                scheme if name in scales else None,
                role(name),
                formats.get(name),
            )
            for name, tensor in own.items()
        ]
        config = accepting(module_settings(model, Ignore()))
        empty = tuple(name for name in ignored if not state[name].numel())
        self.mirror = Mirror(Needs(tuple(slices), aliases, tuple(ignored), config=config, empty=empty))

        self._copies: list[Copy] = []
        for number, piece in enumerate(slices):
            data = self.mirror.bytes_of(number)
            copies = [(own[piece.name], piece.values(data))]
            for name in (piece.name, *(alias for alias, to in aliases.items() if to == piece.name)):
                if name in scales:  # tied weights may each have scales of their own
                    copies.append((scales[name], piece.scales(data)))
            for live, mirrored in copies:
                mirrored.copy_(live)
            self.mirror.trust(number)
            self._copies += copies

        self._devices = {live.device for live, _ in self._copies}
        arenas = {
            device: arena_for(device, sum(live.nbytes for live, _ in self._copies if live.device == device))
            for device in self._devices
        }
        self._uploader = Uploader(self._copies, self.mirror.pinnable, arenas.values())
        self._patcher = None
        if len(self._devices) == 1 and can_patch(device := self._copies[0][0].device):
            self._patcher = Patcher(self.mirror, self._copies, self._uploader, arenas[device])

    def review(self) -> bool:
        self._memory.check()
        return False

    def reload(self) -> None:
        self._write(self._uploader.upload)

    def settle(self) -> None:
        self._memory.check()
        if self._patcher:
            self._patcher.settle(patched=False)

    def expect_patches(self) -> None:
        pass

    def audit(self) -> list[str]:
        """Forward passes may change a buffer, so only weights count."""
        self._memory.check()
        needs, origin = self.mirror.needs, self.mirror.data.ctypes.data
        wrong = []
        for live, mirrored in self._copies:
            piece = needs.slices[bisect.bisect_right(needs.offsets, mirrored.data_ptr() - origin) - 1]
            if piece.role == "weight" and not torch.equal(flat_bytes(live.cpu()), flat_bytes(mirrored)):
                wrong.append(piece.name)
        return wrong

    def plan(self) -> Plan | str:
        if not (patcher := self._patcher):
            return "the weights are not all on one device that takes patches"
        self._memory.check()
        return Plan(partial(self._write, patcher.write), partial(self._settle_patch, patcher), patcher.stage())

    def _settle_patch(self, patcher: Patcher) -> None:
        self._memory.check()
        patcher.settle(patched=True)

    @torch.inference_mode()
    def _write(self, write: Callable[[], None]) -> None:
        for device in self._devices:  # a forward pass returns before its kernels have run, on whichever stream
            if device.type != "cpu":
                with selected(device):
                    torch.accelerator.synchronize(device)
        self._memory.check()
        write()
