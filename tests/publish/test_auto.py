"""`auto` weighs a delta against whole tensors by the time that its link has taken."""

import time

import pytest
import torch

import ckptsync
from benchmarks.workload import module_of, served_module
from ckptsync.publish import sender
from ckptsync.replica.mirror import Mirror
from ckptsync.source import passes
from tests.support.modules import assert_holds


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(passes, "SAMPLE_BYTES", 1 << 20)
    monkeypatch.setattr(passes, "BATCH_BYTES", 1 << 18)
    monkeypatch.setattr(sender, "TIMED_BYTES", 1 << 20)
    monkeypatch.setattr(sender, "CHUNK_BYTES", 1 << 18)


def weights_and_step(count):
    generator = torch.Generator().manual_seed(0)
    old = {f"{n}.weight": torch.randn(512, 512, generator=generator).bfloat16() for n in range(count)}
    new = {name: torch.where(torch.rand(512, 512, generator=generator) < 0.15, -w, w) for name, w in old.items()}
    return old, new


def step_report(module, old, new):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        publisher.publish(old)
        return publisher.publish(new)


@pytest.mark.parametrize(("link", "encoding"), [("shared memory", "fp8"), ("slow", "delta")])
def test_a_dense_step_goes_whole_only_where_the_link_is_quick(monkeypatch, link, encoding):
    if link == "slow":
        write = Mirror.write
        monkeypatch.setenv("CKPTSYNC_SHARED_MEMORY", "0")
        monkeypatch.setattr(Mirror, "write", lambda *args: (time.sleep(0.03), write(*args)))
    old, new = weights_and_step(32)
    module = served_module(old)
    assert step_report(module, old, new).encoding == encoding
    assert_holds(module, new)


def test_a_dense_step_of_an_unquantized_model_goes_whole():
    old, new = weights_and_step(32)
    new = {name: torch.where(w == old[name], w, w * 1.5) for name, w in new.items()}  # both bytes of a value
    module = module_of({name: torch.zeros_like(weight) for name, weight in old.items()})
    assert step_report(module, old, new).encoding == "fp8"
    assert all(torch.equal(weight, new[name]) for name, weight in module.state_dict().items())


def test_what_a_quantized_model_keeps_in_bf16_does_not_make_a_step_dense():
    old, stepped = weights_and_step(40)
    kept = list(old)[:8]
    quantized = served_module({name: weight for name, weight in old.items() if name not in kept})
    module = module_of({name: torch.zeros_like(old[name]) for name in kept} | quantized.state_dict())
    report = step_report(module, old, old | {name: stepped[name] for name in kept})
    assert report.encoding == "delta"
    assert report.wire_bytes < 1 << 20
