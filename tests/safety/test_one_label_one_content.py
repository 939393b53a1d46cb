"""A label that ckptsync chose, or that replicas share, stands for one content."""

import contextlib

import pytest
import torch
from torch import nn

import ckptsync
from tests.support.modules import Served, Stuck, assert_holds, wait_until, weights

A, B = weights(1), weights(2)


class Calibrated(nn.Module):
    """A layer with a static activation scale, which a source may leave out, as it may kv scales."""

    def __init__(self, input_scale=1.0):
        super().__init__()
        self.layer = layer = nn.Module()
        layer.weight = nn.Parameter(torch.zeros(8, 8, dtype=torch.float8_e4m3fn), requires_grad=False)
        layer.register_buffer("weight_scale", torch.tensor(1.0))
        layer.register_buffer("input_scale", torch.tensor(input_scale))


WEIGHT = {"layer.weight": torch.ones(8, 8)}


@contextlib.contextmanager
def after_a_restart(module, source, version=None):
    """A new publisher, beside a replica that has taken `source` from the one before."""
    with ckptsync.Publisher("tcp://127.0.0.1:0") as first:
        replica = ckptsync.attach(module, first.address)
        first.publish(source, version)
    with replica, ckptsync.Publisher(first.address) as publisher:
        yield publisher


def test_a_default_label_is_not_used_again_after_a_timeout_or_a_lower_label():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module := Stuck(), publisher.address):
        assert publisher.publish(A).version == 1
        with module.busy(), pytest.raises(TimeoutError, match="Version 2 timed out"):
            publisher.publish(B, timeout=0.5)
        assert publisher.publish(A).version == 3
        publisher.publish(B, version=1)
        assert publisher.publish(A).version == 4


def test_a_source_that_is_refused_spends_no_label():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(Served(), publisher.address):
        with pytest.raises(ValueError, match="NaN"):
            publisher.publish(A | {"gain": A["gain"] * torch.nan})
        assert publisher.publish(A).version == 1


def test_a_new_publisher_skips_a_label_that_only_a_replica_that_is_gone_has_served():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as first:
        replica = ckptsync.attach(slow := Stuck(), first.address)
        with ckptsync.attach(Served(), first.address):
            first.wait_for(2, 60)
            first.publish(A)
            with slow.busy():
                with pytest.raises(TimeoutError, match="1 other replica"):
                    first.publish(B, timeout=1)
                wait_until(lambda: not slow.forward.gate._shut)
    with replica, ckptsync.Publisher(first.address) as second:
        assert replica.version == 1
        assert second.publish(A).version == 3


def test_a_new_publisher_learns_the_scales_that_its_replicas_were_sent():
    with after_a_restart(Calibrated(), WEIGHT | {"layer.input_scale": torch.tensor(0.25)}) as publisher:
        with ckptsync.attach(early := Calibrated(), publisher.address):
            publisher.wait_for(2, 60)
            assert publisher.publish(WEIGHT).replicas == 2
        with ckptsync.attach(late := Calibrated(), publisher.address) as replica:
            wait_until(lambda: replica.version == 2)
    assert (early.layer.input_scale, late.layer.input_scale) == (0.25, 0.25)


def test_replicas_that_start_with_different_scales_share_no_label_until_they_are_sent_some():
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(Calibrated(1.0), publisher.address) as one,
        ckptsync.attach(Calibrated(2.0), publisher.address) as other,
    ):
        publisher.wait_for(2, 60)
        for _ in range(2):
            with pytest.raises(ckptsync.SyncError, match="input_scale differs from another replica's"):
                publisher.publish(WEIGHT)
            assert [one.version, other.version].count(None) == 1
        assert publisher.publish(WEIGHT | {"layer.input_scale": torch.tensor(3.0)}).replicas == 2


def test_after_a_restart_a_partial_update_builds_on_what_was_served_and_not_on_start_up_weights():
    with after_a_restart(synced := Stuck(), A) as publisher, ckptsync.attach(Served(), publisher.address) as fresh:
        publisher.wait_for(2, 60)
        with synced.busy():  # so the other could be first
            pending = publisher.publish({"gain": B["gain"]}, partial=True, wait=False, min_replicas=1)
            with pytest.raises(TimeoutError):
                pending.result(0.5)
        assert pending.result(60).replicas == 1
        with pytest.raises(ckptsync.SyncError, match="differs from another replica's"):
            publisher.publish({"gain": B["gain"]}, partial=True)
        assert fresh.version is None
    assert_holds(synced, A | {"gain": B["gain"]})


def test_a_fresh_replica_with_the_same_base_takes_a_restarted_trainers_partial_update():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as first:
        replica = ckptsync.attach(Served(), first.address)
        first.publish({"gain": A["gain"]}, partial=True)
    with replica, ckptsync.Publisher(first.address) as second, ckptsync.attach(Served(), second.address):
        second.wait_for(2, 60)
        assert second.publish({"gain": B["gain"]}, partial=True).replicas == 2


def test_a_base_in_another_format_cannot_be_compared_and_is_refused():
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(Served(), publisher.address),
        ckptsync.attach(Served(), publisher.address, scale="ue8m0"),
    ):
        publisher.wait_for(2, 60)
        with pytest.raises(ckptsync.SyncError, match=r"cannot be compared\. Publish the whole model"):
            publisher.publish({"gain": B["gain"]}, partial=True)
