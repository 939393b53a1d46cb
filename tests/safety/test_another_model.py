"""A replica that a source does not fit is refused by name, and the others get the version."""

import contextlib

import pytest
import torch
from torch import nn

import ckptsync
from ckptsync.source.catalog import Catalog
from ckptsync.source.convert import Converter
from ckptsync.source.fit import Fit
from ckptsync.source.read import fitted, read, stream
from tests.safety.test_another_config import assert_equal, tiny
from tests.support.modules import Fp8Linear, Served, as_bytes, assert_holds, checkpoint, holding, wait_until, weights
from tests.support.trainers import catalog_of, fused_experts

A, B = weights(1), weights(2)


def changed(**parts):
    module = Served()
    for name, part in parts.items():
        delattr(module, name) if part is None else setattr(module, name, part)
    return module


OTHERS = {
    "smaller": (lambda: changed(down=None), "down.weight is not a tensor of the served model"),
    "larger": (lambda: changed(extra=nn.Linear(2, 2)), "missing extra.weight"),
    "wider": (lambda: changed(down=Fp8Linear((256, 512))), "down.weight has shape [256, 300]"),
    "unrelated": (lambda: nn.Linear(2, 2), "up.weight is not a tensor of the served model"),
    "integers": (lambda: changed(router_bias=torch.zeros(5, dtype=torch.int32)), "router_bias is torch.float32"),
}


class Fleet:
    def __init__(self, stack):
        self.publisher, self._stack, self._count = (
            stack.enter_context(ckptsync.Publisher("tcp://127.0.0.1:0")),
            stack,
            0,
        )

    def join(self, module, **options):
        replica = self._stack.enter_context(ckptsync.attach(module, self.publisher.address, **options))
        self._count += 1
        self.publisher.wait_for(self._count, 30)
        return replica

    def refusal(self, source, **options):
        """Of a call that waits for every replica."""
        with pytest.raises(RuntimeError) as caught:
            self.publisher.publish(source, timeout=30, **options)
        return str(caught.value)


@pytest.fixture
def fleet():
    with contextlib.ExitStack() as stack:
        yield Fleet(stack)


@pytest.mark.parametrize("kind", OTHERS)
def test_another_model_is_named_and_stops_nobody(fleet, kind):
    right, wrong, reason = Served(), OTHERS[kind][0](), OTHERS[kind][1]
    before, stranger, replica = as_bytes(wrong.state_dict()), fleet.join(wrong), fleet.join(right)
    assert fleet.publisher.publish(iter(A.items()), min_replicas=1).replicas == 1
    assert_holds(right, A)
    fleet.publisher.publish(B, min_replicas=1, wait=False).result()
    assert_holds(right, B)
    fleet.publisher.publish({"gain": A["gain"]}, partial=True, min_replicas=1)
    assert_holds(right, B | {"gain": A["gain"]})

    fleet.publisher.publish(A, min_replicas=1)
    assert_holds(right, A)
    assert (stranger.version, replica.version, as_bytes(wrong.state_dict())) == (None, 4, before)
    refusal = fleet.refusal(B)
    assert stranger._agent.name in refusal
    assert reason in refusal


def test_a_source_that_fits_no_replica_is_an_input_error(fleet):
    fleet.join(Served())
    fleet.join(changed(down=None))
    with pytest.raises(ValueError, match=r"^The source is missing gain\."):
        fleet.publisher.publish({name: A[name] for name in A if name != "gain"}, min_replicas=1)
    with pytest.raises(ValueError, match=r"^up\.weight has 76,?800 NaN"):
        fleet.publisher.publish(A | {"up.weight": A["up.weight"] * torch.nan}, min_replicas=1)


def test_a_quantized_source_reaches_the_replicas_of_its_format(fleet):
    fleet.join(Served((64, 64)), block=(64, 64))
    fleet.join(holding(A))
    fleet.join(right := Served())
    assert fleet.publisher.publish(iter(checkpoint(B, right).items()), min_replicas=1).replicas == 1
    assert_holds(right, B)


def test_another_config_stays_refused_in_partial_updates(fleet):
    stranger, source = fleet.join(tiny(rms_norm_eps=0.1)), tiny(seed=1)
    fleet.join(right := tiny())
    third = fleet.join(nn.Linear(2, 2))
    fleet.publisher.publish(source, min_replicas=1)
    assert_equal(right, source)
    third.close()  # which changes the set of layouts
    refusal = fleet.refusal({"model.norm.weight": torch.ones(32)}, partial=True)
    assert "builds on did not fit: config.rms_norm_eps" in refusal
    wait_until(lambda: (right.model.norm.weight == 1).all())
    assert stranger.version is None


def test_another_models_names_and_experts_do_not_mislead(fleet):
    fused, served = fused_experts(8, 6)
    right = holding({f"model.{name}": torch.zeros_like(tensor) for name, tensor in served.items()})
    fleet.join(holding(fused_experts(8, 6, count=8)[1]))
    fleet.join(right)
    fleet.publisher.publish(iter(fused.items()), min_replicas=1)
    assert_holds(right, {f"model.{name}": tensor for name, tensor in served.items()})


def test_a_replica_that_ties_two_tensors_does_not_stop_one_that_does_not(fleet):
    tied, untied, source = (nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)) for _ in range(3))
    tied[1].weight = tied[0].weight
    stranger = fleet.join(tied)
    fleet.join(untied)
    fleet.publisher.publish(source, min_replicas=1)
    assert_equal(untied, source)
    assert stranger.version is None


def test_a_replica_fits_only_if_all_of_its_workers_do():
    def stages(width):
        state = {"first": torch.ones(2), "last": torch.ones(width)}
        return [layout for other in state for layout in catalog_of(state, [other]).layouts.values()]

    def unfit(width, *replicas):
        catalog = Catalog(layout for workers in replicas for layout in workers)
        fit = Fit(catalog, catalog.crews(replicas))
        source = stream({"first": torch.ones(2), "last": torch.ones(width)})
        list(Converter(fit).whole_tensors(fitted(read(source, catalog), True, fit), False, set()))
        return fit.unfit.keys()

    narrow, wide = stages(3), stages(4)
    assert narrow[1] == wide[1]
    assert unfit(3, narrow, wide) == {wide[0].key}
    with pytest.raises(ckptsync.SyncError, match=r"last has shape \[5\]"):
        unfit(5, narrow, wide)
