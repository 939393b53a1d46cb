"""No commit holds requests up for nothing. tests/engines/vllm/test_in_flight.py has the same for vLLM."""

import threading

import pytest
import torch

import ckptsync
from tests.support.modules import Served, Stuck, assert_holds, wait_until, weights

A, B = weights(1), weights(2)


@pytest.fixture
def publisher():
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        yield publisher


@pytest.mark.parametrize("commit", ["auto", "reload"])
def test_a_version_with_the_same_bytes_waits_for_no_forward_pass(publisher, commit):
    with ckptsync.attach(module := Stuck(), publisher.address, commit=commit) as replica:
        publisher.publish(A, 1)
        with module.busy():
            report = publisher.publish(A, 2, timeout=30)
            assert (replica.version, report.pause_s, report.write_s) == (2, 0, 0)
        publisher.publish(B, 3)
    assert_holds(module, B)


@pytest.mark.parametrize("name", ["up.weight", "gain", "router_bias"])
def test_a_version_with_the_same_bytes_still_repairs_drift(publisher, name):
    with ckptsync.attach(module := Served(), publisher.address):
        publisher.publish(A)
        module.state_dict()[name].view(-1).view(torch.uint8)[1] ^= 1
        publisher.publish(A)
        assert_holds(module, A)


def passes(module):
    """Whether a forward pass gets in and out."""
    (leave := threading.Event()).set()
    (thread := threading.Thread(target=module, args=(threading.Event(), leave), daemon=True)).start()
    thread.join(0.5)
    return not thread.is_alive()


@pytest.mark.parametrize("end", ["timeout", "publisher lost", "replica closed"])
def test_a_commit_that_waits_for_a_forward_pass_ends_when_nobody_wants_it(publisher, end):
    with ckptsync.attach(module := Stuck(), publisher.address) as replica:
        publisher.publish(A, 1)
        with module.busy():
            pending = publisher.publish(B, 2, wait=False, timeout=3 if end == "timeout" else 600)
            wait_until(lambda: pending.done() or not passes(module))
            if end == "publisher lost":
                publisher._stop()
            elif end == "replica closed":
                replica.close()
            pending.exception(60)
            assert any(passes(module) for _ in range(60))
        assert passes(module)
    assert replica.version == 1
    assert_holds(module, A)
