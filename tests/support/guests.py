"""What the forked processes of tests/safety do, beyond the actors of tests/faults."""

import ctypes
import os
import time

import torch.distributed as dist

from tests.faults.actors import here, open_publisher, state


def publish(name, only=None, form=dict, **options):
    """`only` holds the first letters of the tensors to give."""
    tensors = [(key, tensor) for key, tensor in state(name).items() if only is None or key[0] in only]
    return here.publisher.publish(form(tensors), name, **{"timeout": 600} | options)


def open_alone(address):
    return open_publisher(address, group=dist.new_group([dist.get_rank()], use_local_synchronization=True))


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def fork_an_idler():
    if not (child := os.fork()):
        time.sleep(120)
        os._exit(0)
    return child
