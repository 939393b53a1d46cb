"""Workers that read a store under any layout, and a count of what they and the trainer ask of it."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from ckptsync.checkpoint.names import SHARDED_BY_COLUMNS
from ckptsync.replica.loader import StoreLoader
from ckptsync.replica.mirror import Mirror
from ckptsync.store import documents
from ckptsync.store.bucket import Bucket
from ckptsync.store.chain import Chain
from ckptsync.transport import Endpoint
from ckptsync.weights.layout import Layout

TIMED = (documents.LEASE, documents.REPLICAS)  # heartbeats, which follow the clock and not the steps


class Request(NamedTuple):
    verb: str
    path: str
    nbytes: int  # read


@contextlib.contextmanager
def counted():
    """Yields a list that gets every request of this process. Each range is one."""
    requests = []

    def counting(verb):
        real = getattr(Bucket, verb)

        def call(bucket, path, *args, **options):
            result = real(bucket, path, *args, **options)
            found = result if verb == "ranges" else [result or b""] if verb == "get" else [b""]
            if not str(path).startswith(TIMED):
                requests.extend(Request(verb, path, len(data)) for data in found)
            return result

        return call

    verbs = "get", "ranges", "put", "create", "listing", "delete"
    with mock.patch.multiple(Bucket, **{verb: counting(verb) for verb in verbs}):
        yield requests


def bytes_read(requests):
    return sum(request.nbytes for request in requests)


def chain_at(address, token=None):
    return Chain(Endpoint.parse(address, token))


def sharded(layout, rank, size):
    """As vLLM divides a decoder. Where there are fewer blocks than workers, as with kv heads, several hold each."""
    slices = []
    for piece in layout.slices:
        if len(piece.shape) < 2:
            slices.append(piece)
        elif piece.is_weight or not piece.format:
            dim = -1 if piece.name.split(".")[-2] in SHARDED_BY_COLUMNS else -2
            box, unit, side = list(piece.box), piece.units[dim], piece.shape[dim]
            blocks = -(-side // unit)
            first = rank * blocks // size
            box[dim] = first * unit, min(max((rank + 1) * blocks // size, first + 1) * unit, side)
            own = piece.narrowed(tuple(box))
            slices += own.stored if piece.is_weight else [own]
    return Layout(tuple(slices))


class Reader:
    """A worker's mirror and loader, with no engine. It starts with no weights, or with those of a checkpoint."""

    def __init__(self, address, layout, token=None, checkpoint=None):
        self.chain, self.mirror = chain_at(address, token), Mirror(layout)
        self.loader = StoreLoader(self.chain, self.mirror)
        if checkpoint:
            for piece in layout.slices:
                self.mirror.values(piece).copy_(_part(piece, checkpoint))
            self.mirror.trust()

    def stage(self, record, turn=contextlib.nullcontext):
        try:
            self.loader.load(record.manifest.number, record.sha, turn)
        except Exception:
            self.mirror.roll_back()
            raise

    def load(self, record):
        self.stage(record)
        self.mirror.accept()

    def differing(self, checkpoint):
        """The slices whose bytes are not those of a cold start from that checkpoint."""
        pairs = ((piece, self.mirror.values(piece), _part(piece, checkpoint)) for piece in self.mirror.layout.slices)
        return [piece for piece, held, wanted in pairs if not _bytes(held).equal(_bytes(wanted))]


def _part(piece, checkpoint):
    tensor = checkpoint[piece.name]
    return tensor[tuple(slice(*span) for span in piece.box)].to(piece.torch_dtype)


def _bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)
