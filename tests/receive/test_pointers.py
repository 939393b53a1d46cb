import pytest
import torch
from torch import nn

import ckptsync
from ckptsync.receive import pointers

PLACES = {
    "0.weight": lambda layer: layer.weight,
    "0.buffer": lambda layer: layer.buffer,
    "0.plain": lambda layer: layer.plain,
    "0.listed[1]": lambda layer: layer.listed[1],
    "0.keyed['a']": lambda layer: layer.keyed["a"],
}
CHANGES = {
    "address": torch.clone,
    "shape": lambda tensor: tensor[:3],
    "stride": lambda tensor: tensor.T,
    "dtype": lambda tensor: tensor.view(torch.int32),
}


@pytest.fixture
def model():
    layer = nn.Linear(4, 4).requires_grad_(False)
    layer.register_buffer("buffer", torch.ones(4, 4), persistent=False)
    layer.plain, layer.listed, layer.keyed = torch.ones(4, 4), [None, torch.ones(4, 4)], {"a": torch.ones(4, 4)}
    return nn.Sequential(layer)


@pytest.mark.parametrize("what", CHANGES)
@pytest.mark.parametrize("name", PLACES)
def test_any_change_of_any_tensor_is_named_and_can_be_put_back(model, name, what):
    before, tensor = pointers.survey(model), PLACES[name](model[0])
    tensor.data = CHANGES[what](tensor.data)
    with pytest.raises(ckptsync.SyncError) as error:
        pointers.check(before, pointers.survey(model), "")
    assert f"old memory of {name} ({what} " in str(error.value)
    assert ";" not in str(error.value)
    pointers.put_back(before, pointers.survey(model), keep_values=False)
    pointers.check(before, pointers.survey(model), "")


def test_a_deleted_tensor_is_named_and_a_new_one_is_no_fault(model):
    before = pointers.survey(model)
    model[0].extra = torch.ones(1)
    model[0].weight.add_(1)
    pointers.check(before, pointers.survey(model), "")
    del model[0].plain
    with pytest.raises(ckptsync.SyncError, match=r"0.plain \(deleted\)"):
        pointers.check(before, pointers.survey(model), "")


def test_new_values_can_be_moved_to_the_old_address(model):
    before, address = pointers.survey(model), model[0].plain.data_ptr()
    model[0].plain = torch.full((4, 4), 7.0)
    pointers.put_back(before, pointers.survey(model), keep_values=True)
    assert (model[0].plain.data_ptr(), model[0].plain.mean()) == (address, 7)
