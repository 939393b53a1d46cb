"""kv-cache scales that follow what a trainer's forward passes see."""

import functools
import inspect
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

from ckptsync.errors import InputError, UnsupportedError
from ckptsync.formats.scheme import FP8_MAX
from ckptsync.source.catalog import Catalog
from ckptsync.source.modules import Tree
from ckptsync.source.named import Named
from ckptsync.source.names import speller, without_torch_wrappers

log = logging.getLogger("ckptsync")

# Q is among them since vLLM's GPU kernels round it too, and would clip it if it borrowed K's scale.
SCALES = ("q_scale", "k_scale", "v_scale")
HEADROOM = 2  # a new scale leaves room for at least this many times the peak
LEAST_USE = 1 / 256  # of a scale's range; below it, ordinary values sink among the subnormals

_OBSERVER = "_ckptsync_kv"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


class ScaleReading(NamedTuple):
    peak: float  # since the last publish; 0 if no forward pass has run
    scale: float  # as last published; 0 if none was


Readings = dict[str, ScaleReading]  # by the scale's name in the source


class _Observer:
    """Records the peaks of Q, K and V in one attention layer."""

    alive: ClassVar[weakref.WeakSet["_Observer"]] = weakref.WeakSet()  # without any, no module need be searched

    def __new__(cls) -> Self:
        """Registers every observer as alive, also those that come from copying a model."""
        self = super().__new__(cls)
        cls.alive.add(self)
        return self

    def __init__(self) -> None:
        self.peaks, self.scales = torch.zeros(len(SCALES)), [0.0] * len(SCALES)
        self.warning: str | None = None

    def see(self, *tensors: torch.Tensor) -> None:
        """Raises the peaks to cover Q, K and V. They stay on the device, so a forward pass never waits for it."""
        ends = torch.stack([end.float() for tensor in tensors for end in tensor.detach().aminmax()])
        peaks = ends.abs().view(-1, 2).amax(1).nan_to_num(0, 0)  # an overflow is the trainer's to skip
        self.peaks = torch.maximum(self.peaks.to(peaks.device), peaks)


def calibrate_kv(model: nn.Module) -> None:
    """From now on, `publish(model)` also sends kv-cache scales that fit what the model's forward passes have seen.

    `model` is a transformers model, wrapped or not. A scale changes only if values would clip, or would use
    less than 1/256 of its range.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"calibrate_kv takes the trainer's nn.Module, not a {type(model).__name__}.")
    layers = _attention_layers(model)
    if not layers:
        raise UnsupportedError(
            f"{type(model).__name__} has no self_attn layer that goes through transformers' attention interface, so "
            "its keys and values cannot be observed. Publish model.layers.N.self_attn.k_scale and v_scale yourself."
        )
    for name, layer in layers.items():
        if getattr(layer, "kv_lora_rank", None):
            raise UnsupportedError(
                f"{name} is latent attention (MLA), whose cache holds neither K nor V. Leave out calibrate_kv."
            )
    for layer in layers.values():
        _listen_to(_forward(layer).__globals__[_INTERFACE])
        vars(layer).setdefault(_OBSERVER, _Observer())


def _forward(layer: nn.Module) -> Any:
    return inspect.unwrap(type(layer).forward)


def _attention_layers(model: nn.Module) -> dict[str, nn.Module]:
    paths = ((without_torch_wrappers(f"{name}."), module) for name, module in model.named_modules())
    return {
        path.removesuffix("."): module
        for path, module in paths
        if path.endswith(".self_attn.") and _INTERFACE in _forward(module).__code__.co_names
    }


def _listen_to(interface: Any) -> None:
    """Wraps transformers' attention functions, to show observers Q, K and V.

    A module hook would not do, since none sees K after the rotary embedding.
    """
    if "get_interface" in vars(interface):
        return
    if not (lookup := getattr(interface, "get_interface", None)):
        raise UnsupportedError("calibrate_kv needs a newer transformers: pip install --upgrade transformers")

    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(_attend, lookup(*args, **kwargs))

    interface.get_interface = get_interface


def _attend(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and (observer := getattr(args[0], _OBSERVER, None)) is not None:
        observer.see(*args[1:4])
    return attend(*args, **kwargs)


def next_scale(peak: float, scale: float) -> float:
    """The scale to publish for `peak`: the old one if it still fits, or else a power of two.

    Powers of two are exact in BF16, in which vLLM's loader holds these scales.
    """
    if not peak or LEAST_USE * FP8_MAX * scale <= peak <= FP8_MAX * scale:
        return scale
    return 2.0 ** math.ceil(math.log2(HEADROOM * peak / FP8_MAX))


class Calibration:
    """One publish's view of a source's observers. It is empty unless `calibrate_kv` was called."""

    def __init__(self, model: nn.Module | None) -> None:
        self._observers: dict[str, _Observer] = {}
        if model is not None and _Observer.alive:
            self._observers = Tree(model).having(_OBSERVER)
        self.readings: Readings = {
            path + kind: ScaleReading(peak, scale)
            for (path, observer), peaks in zip(self._observers.items(), self._peaks(), strict=True)
            for kind, peak, scale in zip(SCALES, peaks, observer.scales, strict=True)
        }

    def _peaks(self) -> list[list[float]]:
        """Every observer's peaks, brought to the host in one copy."""
        peaks = [observer.peaks for observer in self._observers.values()]
        return torch.stack([one.to(peaks[0].device) for one in peaks]).tolist() if peaks else []

    def scales(self, ranks: Sequence[Readings], catalog: Catalog) -> list[Named]:
        """The scales to send, from the readings of every rank that publishes. All ranks come to the same values."""
        if not self._observers or not catalog.layouts:
            return []
        if warning := _why_not(self.readings, catalog):
            first = next(iter(self._observers.values()))
            if first.warning != warning:
                first.warning = warning
                log.warning("calibrate_kv sends no scales. %s", warning)
            return []
        result, changed = [], 0
        for path, observer in self._observers.items():
            for at, kind in enumerate(SCALES):
                readings = [rank[path + kind] for rank in ranks if path + kind in rank]
                scale = max(reading.scale for reading in readings)
                observer.scales[at] = next_scale(max(reading.peak for reading in readings), scale)
                if observer.scales[at] != scale:
                    changed += 1
            observer.peaks = torch.zeros_like(observer.peaks)
            if all(observer.scales):  # vLLM takes K's and V's only together
                pairs = zip(SCALES, observer.scales, strict=True)
                result += [Named(path + kind, torch.tensor(s), buffer=True, persistent=False) for kind, s in pairs]
        if changed:
            log.info("calibrate_kv changes %d scale(s), so running requests are recomputed.", changed)
        return result


def _why_not(names: Iterable[str], catalog: Catalog) -> str | None:
    """Why the replicas cannot take the scales `names`, or None."""
    if any(layout.kv_scales_fixed for layout in catalog.layouts.values()):
        return (
            "A replica's CUDA graphs hold its kv scales by value. Start it with cudagraph_mode PIECEWISE, or with "
            "another attention backend."
        )
    if not any(name in catalog.wanted for name in map(speller(catalog.names, catalog.aliases).find, names)):
        return "The replicas take none. Serve the model quantized, with --kv-cache-dtype fp8."
    return None
