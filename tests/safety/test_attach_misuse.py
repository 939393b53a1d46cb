"""Whatever `attach` is given, it works or raises `SyncError`, and a forked child harms nothing."""

import enum
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptsync
from tests.support.modules import Served, assert_holds, weights

A = weights(1)


class Hostile:
    def _raise(self, *_):
        raise KeyError("planted")

    __eq__ = __bool__ = __repr__ = __hash__ = __iter__ = _raise


class Text(str):
    __slots__ = ()
    __eq__ = __hash__ = __str__ = __format__ = startswith = strip = Hostile._raise


class AllEqual(Served):
    def __eq__(self, other):
        return True

    __hash__ = nn.Module.__hash__


class NoState(Served):
    def state_dict(self, *args, **kwargs):
        raise KeyError("planted")


def with_buffer(tensor):
    (module := nn.Linear(2, 2)).register_buffer("odd", tensor)
    return module


@pytest.fixture
def publisher():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        yield publisher


def test_a_bad_argument_is_refused_and_leaves_the_module_fit_to_attach(publisher):
    module = Served()
    anywhere = [Hostile(), b"auto", 1.5, False, [], np.zeros(2), torch.zeros(2), Path("x"), "", "\0", "\ud800"]
    blocks = [(0, 1), (True, True), (128,), (1.0, 1.0), (1 << 70, 1), ("1", "1"), (Hostile(), 1), (64, 64)]
    for name in ("address", "token", "in_flight", "commit", "block", "scale"):
        for value in anywhere + (blocks if name == "block" else []):
            with pytest.raises(ckptsync.SyncError):
                ckptsync.attach(module, **{"address": publisher.address, name: value})
            assert "forward" not in vars(module)
    with ckptsync.attach(module, publisher.address):
        assert publisher.publish(A).replicas == 1
    assert_holds(module, A)


def test_a_bad_target_is_refused_and_left_as_it_was(publisher):
    modules = [NoState(), nn.LazyLinear(2), nn.ReLU(), with_buffer(torch.eye(2).to_sparse())]
    for target in [None, Served, Hostile(), A, *modules]:
        with pytest.raises(ckptsync.SyncError):
            ckptsync.attach(target, publisher.address)
    assert not any("forward" in vars(module) for module in modules)


def test_odd_subclasses_of_good_arguments_work(publisher):
    size = enum.IntEnum("Size", {"FULL": 128}).FULL
    scale = enum.StrEnum("Scale", {"FLOAT": "float"}).FLOAT
    odd = dict(in_flight=Text("keep"), commit=Text("auto"), block=[np.int64(128), size], scale=scale)
    modules = [AllEqual(), AllEqual()]
    with (
        ckptsync.attach(modules[0], Text(publisher.address), **odd),
        ckptsync.attach(modules[1], publisher.address),
    ):
        publisher.wait_for(2, 30)
        publisher.publish(A)
    for module in modules:
        assert_holds(module, A)


FORKS = """
import os, sys, torch, ckptsync
from tests.support.modules import Served, assert_holds, weights

torch.set_num_threads(1)
module = Served()
publisher = ckptsync.Publisher("tcp://127.0.0.1:0")
replica = ckptsync.attach(module, publisher.address)
publisher.publish(weights(1), 1)
if not (child := os.fork()):
    for use in (lambda: replica.version, replica.__enter__):
        try:
            use()
        except ckptsync.SyncError as error:
            print("forked child" in str(error), flush=True)
    replica.close()
    module(torch.ones(256))
    sys.exit()
print(os.waitpid(child, 0)[1], publisher.publish(weights(2), 2, timeout=30).replicas, replica.version)
assert_holds(module, weights(2))
"""


def test_a_forked_child_is_refused_and_its_exit_leaves_its_parent_attached():
    result = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout.split()) == (0, ["True", "True", "0", "1", "2"]), result.stderr
