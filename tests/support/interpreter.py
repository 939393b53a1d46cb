"""The child process in which Triton's interpreter stands in for a GPU."""

import os
import threading


def start():
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # Triton reads it once, on import

    from triton.runtime.interpreter import InterpretedFunction

    from ckptsync import device

    device.KERNEL_DEVICES.add("cpu")

    # The interpreter keeps its state in globals, and a publisher and a replica each launch from their own thread.
    lock, interpret = threading.Lock(), InterpretedFunction.run

    def one_at_a_time(*args, **kwargs):
        with lock:
            return interpret(*args, **kwargs)

    InterpretedFunction.run = one_at_a_time


def run(label):
    from tests.support.device_checks import CHECKS

    try:
        CHECKS[label]("cpu")
    except BaseException as error:  # pytest's own failures do not pickle
        raise AssertionError(f"{label}: {error!r}") from error
