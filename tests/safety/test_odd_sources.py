"""`ignore=`, and sources that are not quite what they seem."""

import os
from collections.abc import Mapping

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptsync
from tests.support.modules import Served, assert_holds, holding, weights

A, B = weights(1), weights(2)
HEAD = {"v_head.summary.weight": torch.ones(1, 4), "v_head.summary.bias": torch.ones(1)}


@pytest.fixture(scope="module")
def pair():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module := Served(), publisher.address):
        yield publisher, module


@pytest.fixture
def rig(pair):
    pair[0].publish(A)
    assert_holds(pair[1], A)
    return pair


def with_value_head():
    model = holding(B)
    model.v_head = nn.Sequential(nn.Linear(4, 1), nn.LazyLinear(1))
    return model


@pytest.mark.parametrize("ignore", ["v_head.*", ["other", "v_head.*.weight", "v_?ead.*.[b]ias"], {"v_*"}])
@pytest.mark.parametrize("form", ["module", "wrapped", "mapping", "iterator", "file"])
def test_a_value_head_is_left_out_by_pattern(rig, tmp_path, form, ignore):
    save_file(B | HEAD, tmp_path / "model.safetensors")
    sources = dict(module=with_value_head(), mapping=B | HEAD, iterator=iter((B | HEAD).items()), file=tmp_path)
    rig[0].publish(sources.get(form) or nn.ModuleDict({"module": with_value_head()}), ignore=ignore)
    assert_holds(rig[1], B)


def test_an_unknown_tensor_names_the_cure(rig):
    with pytest.raises(ValueError, match=r'not a tensor of the served model.* ignore=\["v_head.summary.weight"\]'):
        rig[0].publish(B | HEAD, ignore="v_head")


def test_a_served_tensor_that_is_ignored_is_missing(rig):
    with pytest.raises(ckptsync.SyncError, match=r"missing up\.weight"):
        rig[0].publish(B, ignore=["up.*"])
    rig[0].publish(B, ignore=(pattern for pattern in ["up.*"]), partial=True)
    assert_holds(rig[1], B | {"up.weight": A["up.weight"]})


@pytest.mark.parametrize("ignore", [None, 3, b"v_head.*", [None], [["a"]], ["a" * 2000]])
def test_a_bad_ignore_is_refused(rig, ignore):
    with pytest.raises(ckptsync.SyncError, match=r"ignore must be|characters in a name"):
        rig[0].publish(B, ignore=ignore)


class Name(str):
    __hash__ = None

    def __str__(self):
        raise RuntimeError


class Hooked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise RuntimeError


class Wrapper(torch.Tensor):
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise RuntimeError


class Lazy(Mapping):
    def __getitem__(self, name):
        return B[name].clone()

    def __iter__(self):
        return iter(B)

    def __len__(self):
        raise RuntimeError


class Place(os.PathLike):
    def __init__(self, path):
        self.path = path

    def __fspath__(self):
        return self.path


class NoIterator:
    def __iter__(self):
        return 7


GOOD = {
    "names": lambda folder: [(Name(name), tensor) for name, tensor in B.items()],
    "tensors": lambda folder: {name: tensor.as_subclass(Hooked) for name, tensor in B.items()},
    "mapping": lambda folder: Lazy(),
    "str": lambda folder: Name(folder),
    "path": lambda folder: Place(str(folder)),
    "bytes path": lambda folder: Place(bytes(folder)),
}
BAD = [Place(3), "", "a\0b", "a" * 5000, b"folder", NoIterator(), [7], [("gain",)], [(1, B["gain"])], [("gain", [1.0])]]
BAD += [B | {"gain": Wrapper(B["gain"])}, B | {"gain": B["gain"].to_sparse()}, B["gain"], None]


@pytest.mark.parametrize("kind", GOOD)
def test_an_odd_subclass_of_a_good_source_works(rig, tmp_path, kind):
    save_file(B, tmp_path / "model.safetensors")
    rig[0].publish(GOOD[kind](tmp_path))
    assert_holds(rig[1], B)


def test_rubbish_is_refused_and_harms_no_later_call(rig):
    def failing():
        yield "gain", B["gain"]
        raise KeyError("the user's own")

    for source in BAD:
        with pytest.raises(ckptsync.SyncError):
            rig[0].publish(source)
    with pytest.raises(KeyError, match="the user's own"):
        rig[0].publish(failing())
    assert_holds(rig[1], A)
    rig[0].publish(B)
    assert_holds(rig[1], B)


def test_a_dict_that_reuses_a_buffer_is_not_taken_for_tied_tensors():
    class Reusing(dict):
        def items(self):
            buffer = torch.empty(4, 4)
            return ((name, buffer.copy_(tensor)) for name, tensor in super().items())

    tied = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    tied[1].weight = tied[0].weight
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(tied, publisher.address),
        pytest.raises(ckptsync.SyncError, match="ties the two"),
    ):
        publisher.publish(Reusing({"0.weight": torch.ones(4, 4), "1.weight": torch.zeros(4, 4)}))
