"""What a step would cost a GPU, counted where Triton's interpreter stands in for one. It takes over its process.

All memory is the host's, so the meter decides which would be the device's: what is made with a `torch.device`, and
what is made of that. The string "cpu", or no device, means the host. As on CUDA, the device's tensors are not `is_cpu`,
have no numpy view and do not mix with the host's, and kernels reach no memory of the host's but pinned.

- A launch is a Triton kernel, a copy, or any other torch call that computes on the device's memory.
- A blocking call is a wait for a stream, a copy that is not both pinned and `non_blocking`, or a call such as
  `nonzero` whose result depends on the device's values.
- The bus carries the copies, and every byte of pinned memory that a kernel loads or stores.
"""

import os
import sys
import threading
import weakref
from collections import Counter

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import ckptsync
from ckptsync.device import SideStream
from ckptsync.replica import writer
from ckptsync.source import catalog
from tests.support import interpreter
from tests.support.modules import Fp8Linear, assert_holds

DEVICE = torch.device("cpu")
MEASURES = "launches", "blocking calls", "bytes"
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "masked_select", "bincount"}

_counts = {"trainer": Counter(), "receiver": Counter()}
_memory = {"device": {}, "pinned": {}}  # the size of each living storage, by its address
_lock = threading.RLock()


def _count(launches=0, blocking=0, nbytes=0):
    frame, files = sys._getframe(), ""
    while frame:
        frame, files = frame.f_back, files + frame.f_code.co_filename
    is_receiver = "ckptsync/replica/" in files or not ("ckptsync/publish/" in files or "ckptsync/source/" in files)
    with _lock:
        _counts["receiver" if is_receiver else "trainer"].update(
            dict(zip(MEASURES, (launches, blocking, int(nbytes)), strict=True))
        )


def _mark(tensor, kind):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "kind"):
        storage.kind, _memory[kind][storage.data_ptr()] = kind, storage.nbytes()
        weakref.finalize(storage, _memory[kind].pop, storage.data_ptr(), None)
    return tensor


def _kind(tensor):
    return getattr(tensor.untyped_storage(), "kind", "host")


def _count_copy(target, source, non_blocking):
    kinds = {_kind(target), _kind(source)}
    if "device" in kinds:
        crosses = len(kinds) == 2
        _count(1, crosses and not (non_blocking and "pinned" in kinds), crosses * target.nbytes)


class _Meter(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        on_device = [tensor for tensor in given if _kind(tensor) == "device"]
        if name == "__get__" and on_device and function.__self__.__name__ == "is_cpu":
            return False
        assert not (on_device and name in ("numpy", "__array__")), "a GPU's tensor has no numpy view"
        result = function(*args, **kwargs)
        places = [x for x in (*args, kwargs.get("device")) if isinstance(x, torch.device | str) and str(x) == "cpu"]
        place = "cpu" if name == "cpu" else places[0] if places else None
        goes_to_device = bool(on_device) if place is None else isinstance(place, torch.device)

        if name == "copy_":
            _count_copy(args[0], args[1], kwargs.get("non_blocking"))
        elif name in ("to", "cpu") and goes_to_device != bool(on_device):
            result = _mark(result.clone(), "device") if goes_to_device else result.clone()
            _count_copy(result, args[0], kwargs.get("non_blocking"))
        elif on_device and name in READS:
            _count(1, 1, args[0].nbytes if name == "tolist" else 8)
        elif goes_to_device:
            made = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and _kind(leaf) == "host"]
            made = [_mark(tensor, "device") for tensor in made if name != "__get__"]
            in_place = name == "__setitem__" or "out" in kwargs or (name.endswith("_") and result is args[0])
            if (made or in_place) and "empty" not in name and name not in ("set_", "requires_grad_"):
                assert all(_kind(t) == "device" or not t.dim() for t in given), f"{name} mixes the host and a GPU"
                is_masked = name.endswith("item__") and any(tensor.dtype == torch.bool for tensor in given[1:])
                is_unsized = name == "repeat_interleave" and "output_size" not in kwargs
                waits = name in SHAPED_BY_VALUES or is_masked or is_unsized
                uploaded = made[0].nbytes if name in ("tensor", "as_tensor") else 0
                _count(1, waits or bool(uploaded), 8 * waits + uploaded)
        return result


def _within(addresses, kind):
    starts, sizes = np.array([(0, 0), *sorted(_memory[kind].copy().items())], np.uint64).T
    below = np.searchsorted(starts, addresses, "right") - 1
    return addresses - starts[below] < sizes[below]


def _metered_access(access, pointers_at, mask_at):
    def run(*args):
        pointers = args[pointers_at]
        addresses = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape)]
        if len(elsewhere := addresses[~_within(addresses, "device")]):
            assert _within(elsewhere, "pinned").all(), "a kernel reaches memory that is not pinned"
            _count(nbytes=len(elsewhere) * pointers.get_element_ty().primitive_bitwidth // 8)
        return access(*args)

    return run


def start():
    interpreter.start()
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    from ckptsync.device import sums

    launch, wait, host_bytes = InterpretedFunction.run, SideStream.wait, SideStream.host_bytes
    bootstrap = threading.Thread._bootstrap_inner

    def metered_launch(*args, **kwargs):
        _count(launches=1)
        with torch._C.DisableTorchFunction():
            return launch(*args, **kwargs)

    def metered_wait(*args):
        _count(blocking=1)
        wait(*args)

    def metered_thread(thread):
        with _Meter():
            bootstrap(thread)

    InterpretedFunction.run, SideStream.wait = metered_launch, metered_wait
    SideStream.host_bytes = lambda *args: _mark(host_bytes(*args), "pinned")
    threading.Thread._bootstrap_inner = metered_thread
    for name, places in dict(create_masked_load=(1, 2), create_masked_store=(1, 3), create_atomic_rmw=(2, 4)).items():
        setattr(InterpreterBuilder, name, _metered_access(getattr(InterpreterBuilder, name), *places))
    writer.FRESH_S = float("inf")  # or the interpreter's slowness would decide whether the drift check is repeated
    catalog.TILE_BYTES, sums.CHUNK_BYTES = 1 << 16, 1 << 14  # so that even a small model has more as it grows
    _Meter().__enter__()


def cost_of(work):
    """By side and measure."""
    for counts in _counts.values():
        counts.clear()
    work()
    return {(side, measure): counts[measure] for side, counts in _counts.items() for measure in MEASURES}


def cost_of_known_calls():
    from ckptsync.device.scatter import scatter

    data, pinned = torch.ones(1024, dtype=torch.uint8, device=DEVICE), SideStream(DEVICE).host_bytes(1024)
    addresses = (data.data_ptr() + torch.arange(1024)).to(DEVICE)
    calls = {
        "host": lambda: torch.ones(8).sum().item(),
        "view": lambda: data[8:].view(torch.int16),
        "arithmetic": lambda: (data + 1).zero_(),
        "download": data.cpu,
        "pinned upload": lambda: data.copy_(pinned, non_blocking=True),
        "nonzero": data.nonzero,
        "wait": SideStream(DEVICE).finish,
        "kernel": lambda: scatter(addresses, data.clone(), pinned, 10),
        "thread": lambda: (thread := threading.Thread(target=data.cpu), thread.start(), thread.join()),
    }
    return {name: tuple(cost_of(call)["receiver", measure] for measure in MEASURES) for name, call in calls.items()}


def cost_of_a_step(layers, blocks, room=1 << 30, in_shards=False):
    """In a run's steady state. A layer has a matrix of so many FP8 blocks, and a bias in BF16.

    Whatever the model, a step changes 1,024 weights, the scales of 4 blocks and 32 biases, all spread evenly.
    `in_shards` gives each matrix as a box and a flat range that meet at a tile's edge, so the tiles stay the same.
    """
    rows = 128 * blocks
    module = torch.nn.ModuleList(Fp8Linear((rows, 128)) for _ in range(layers))
    for layer in module:
        layer.bias = torch.nn.Parameter(torch.zeros(rows, dtype=torch.bfloat16))
    module.to(DEVICE)
    matrices, biases = torch.ones(layers, rows, 128, device=DEVICE), torch.ones(layers, rows, device=DEVICE)
    matrices[:, ::128, 0] = 2  # each block's largest, which can move a little without changing a code
    state = {f"{n}.weight": matrices[n] for n in range(layers)} | {f"{n}.bias": biases[n] for n in range(layers)}

    source = dict(state)
    for name in list(state)[:layers] if in_shards else ():
        top, rest = state[name][:512], state[name][512:].view(-1)
        source[name] = [ckptsync.Shard(top, (rows, 128), (0, 0)), ckptsync.Shard(rest, (rows, 128), top.numel())]

    reports, os.environ["CKPTSYNC_PUBLISHER_DEVICE_BYTES"] = [], str(room)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        for step in range(3):
            matrices.view(1024, -1)[:, 1] *= -1
            matrices.view(4, -1)[:, 0] = 2 + step / 64
            biases.view(32, -1)[:, 0] *= -1
            cost = cost_of(lambda: reports.append(publisher.publish(source)))
    assert (reports[-1].encoding, reports[-1].commit) == ("delta", "patch"), reports[-1]
    assert_holds(module, state)
    return cost
