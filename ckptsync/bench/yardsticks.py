"""What this machine needs for the bare parts of a sync. None of them allocates its output."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import zmq

from ckptsync.bench import sink
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.stats import Sample, timed
from ckptsync.bench.workload import Weights
from ckptsync.child import Child

COPY_FP8, COPY_BF16, QUANTIZE, PYZMQ = "copy of FP8", "copy of BF16", "quantizing", "bare pyzmq"
FRAME_MIB = (1, 8)


def in_memory(model: RandomQwen3, weights: Weights) -> dict[str, Callable[[], Sample]]:
    copies = {name: weight.clone() for name, weight in weights.items()}
    checkpoint = model.quantize(weights, model.empty_checkpoint())
    halves = {name: copies[name].view(-1).view(torch.uint8)[: weights[name].numel()] for name in model.quantized}

    def copy_fp8() -> None:
        for name, target in halves.items():
            target.copy_(checkpoint[name].view(-1).view(torch.uint8))

    def copy_bf16() -> None:
        for name, target in copies.items():
            target.copy_(weights[name])

    work = {COPY_FP8: copy_fp8, COPY_BF16: copy_bf16, QUANTIZE: lambda: model.quantize(weights, checkpoint)}
    return {name: partial(timed, run) for name, run in work.items()}


@contextlib.contextmanager
def on_the_wire(nbytes: int, scratch: Path, curve: bool = False) -> Iterator[dict[str, Callable[[], Sample]]]:
    """Sends `nbytes` over loopback tcp, without copying, to a process that drops them."""
    data = torch.ones(nbytes, dtype=torch.uint8).numpy().data
    with (
        contextlib.closing(Child([sink.__file__], scratch / "sink.log")) as receiver,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as socket,
    ):
        socket.linger = socket.sndhwm = 0
        secret = None
        if curve:
            socket.curve_serverkey, secret = zmq.curve_keypair()
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(receiver.call("listen", secret))

        def send(frame: int) -> Sample:
            starts = range(0, nbytes, frame)

            def send_frames() -> None:
                for at in starts:
                    socket.send(data[at : at + frame], copy=False)

            # The receiver must be reading from the start, or frames would pile up in fresh memory.
            sender = threading.Thread(target=send_frames)
            started = time.perf_counter()
            sender.start()
            try:
                receiver.call("receive", len(starts))
            finally:
                sender.join()
            return {"total_s": time.perf_counter() - started, "wire_bytes": nbytes}

        yield {f"{PYZMQ}, {size} MiB frames": partial(send, size << 20) for size in FRAME_MIB}
