"""Input past each limit. Run as a module, it tries all under a memory cap, and prints what each raised as JSON."""

import json
import resource

import msgspec
import numpy as np
import psutil
import torch
import zstandard
from torch import nn

from ckptsync.engines.live_module import LiveModule
from ckptsync.publish.catalog import Catalog
from ckptsync.publish.sources import shards, stream
from ckptsync.wire import delta, limits
from ckptsync.wire.messages import Ping, pack, unpack
from ckptsync.wire.slices import Needs
from tests.protocol.mutations import PREFIX

CAP_BYTES = 256 << 20
ARRAY, MAP = (msgspec.Raw(head + b"\xff" * 4) for head in (b"\xdd", b"\xdf"))  # each claims 2^32 - 1 items
LONG = "n" * (limits.NAME.most + 1)


def message(*fields):
    return [PREFIX + msgspec.msgpack.encode(fields)]


def hello(*pieces, **needs):
    return message("WorkerHello", "replica", 0, {"slices": pieces} | needs)


def bomb():
    """A gibibyte of zeros, in 32 KiB."""
    stream, zeros = zstandard.ZstdCompressor(level=1).compressobj(1 << 30), bytes(1 << 24)
    return b"".join([*(stream.compress(zeros) for _ in range(64)), stream.flush()])


def many_names(count, length=1):
    return tuple(str(number).ljust(length) for number in range(count))


def attach(name, shape):
    module = nn.Module()
    module.register_buffer(name, torch.zeros(shape))
    LiveModule(module, (128, 128), "float")


def read(name, shape):
    list(shards(stream({name: torch.zeros(shape)}), Catalog(())))


CASES = {  # each with what its refusal must say
    "frame": (limits.FRAME_BYTES, lambda: unpack([pack(Ping()), np.zeros(limits.FRAME_BYTES.most + 1, np.uint8)])),
    "frames": (limits.FRAMES, lambda: unpack([pack(Ping()), *[b""] * (limits.FRAMES.most + 1)])),
    "pieces": (limits.FRAMES, lambda: unpack(message("Pieces", 1, 0, ARRAY))),
    "spans": (limits.FRAMES, lambda: unpack(message("Pieces", 1, 0, [], ARRAY))),
    "parts": (limits.PARTS, lambda: unpack(message("Share", 1, ARRAY))),
    "a part's box": (limits.DIMENSIONS, lambda: unpack(message("Share", 1, [[0, ARRAY]]))),
    "senders": (limits.SENDERS, lambda: unpack(message("Begin", 1, 1, ARRAY))),
    "workers": (limits.WORKERS, lambda: unpack(message("AgentHello", "replica", limits.WORKERS.most + 1, None))),
    "label": (limits.LABEL, lambda: unpack(message("Commit", 1, LONG))),
    "notes": (limits.NOTES, lambda: unpack(message("Serving", 1, 0.0, ARRAY))),
    "kept": (limits.TENSORS, lambda: unpack(message("Staged", 1, [0, 0, 0], MAP))),
    "slices": (limits.TENSORS, lambda: unpack(hello(slices=ARRAY))),
    "aliases": (limits.TENSORS, lambda: unpack(hello(aliases=MAP))),
    "ignored": (limits.TENSORS, lambda: unpack(hello(ignored=ARRAY))),
    "shape": (limits.DIMENSIONS, lambda: unpack(hello(["w", ARRAY, [], "uint8"]))),
    "name": (limits.NAME, lambda: unpack(hello([LONG, [], [], "uint8"]))),
    "ignored name": (limits.NAME, lambda: unpack(hello(ignored=[LONG]))),
    "copies": (limits.COPIES, lambda: unpack(hello(*(["w", [999], [[at, 999]], "uint8"] for at in range(20))))),
    "nesting": ("malformed", lambda: unpack(hello(unknown=msgspec.Raw(b"\x91" * 1_000_000)))),
    "changes": (limits.CHANGES, lambda: delta.decode([bomb()] * 5, 0, 1 << 30, 1 << 40)),
    "changes denied": ("does not match its header", lambda: delta.decode([bomb()] * 5, 0, 10, 1 << 40)),
    "target's name": (limits.NAME, lambda: attach(LONG, ())),
    "target's dimensions": (limits.DIMENSIONS, lambda: attach("w", (1,) * 9)),
    "target's tensors": (limits.TENSORS, lambda: Needs((), ignored=many_names(limits.TENSORS.most + 1))),
    "target's names": (limits.LAYOUT_BYTES, lambda: Needs((), ignored=many_names(51_000, 1000))),
    "source's name": (limits.NAME, lambda: read(LONG, ())),
    "source's dimensions": (limits.DIMENSIONS, lambda: read("w", (1,) * 9)),
}


def outcome(case):
    try:
        case()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__], str(error)
    return [], ""


if __name__ == "__main__":
    cap = psutil.Process().memory_info().vms + CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcomes = {name: outcome(case) for name, (_, case) in CASES.items()}
    print(json.dumps(outcomes | {"unguarded": outcome(lambda: zstandard.decompress(bomb()))}))
