"""Interrupts, threads, forks and odd arguments leave a publisher usable."""

import enum
import fractions
import os
import sys
import threading

import numpy as np
import pytest
import torch

import ckptsync
from tests.support.modules import Served, Stuck, assert_holds, weights

A, B = weights(1), weights(2)


@pytest.fixture
def module():
    return Stuck()


@pytest.fixture
def publisher(module):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        publisher.publish(A)
        yield publisher


def interrupted(call, point):
    """Raises KeyboardInterrupt at one of the points where Python runs signal handlers. False if there are fewer."""
    passed = 0

    def profile(frame, event, argument):
        nonlocal passed
        passed += event in ("call", "c_return")
        if passed == point:
            sys.setprofile(None)
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return passed >= point


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # those that strike in a finalizer
@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("wait", [True, False])
def test_an_interrupt_at_any_point_leaves_the_publisher_usable_from_any_thread(publisher, module, wait, stride):
    point, reports = 1, []
    while interrupted(lambda: publisher.publish(B, wait=wait, timeout=30), point):
        other = threading.Thread(target=lambda: reports.append(publisher.publish(A, timeout=30)), daemon=True)
        other.start()
        other.join(60)
        assert reports.pop().replicas == 1, point
        assert_holds(module, A)
        point += stride
    assert point > 300


def test_timeout_holds_behind_a_pending_version(publisher, module):
    with module.busy():
        pending = publisher.publish(B, wait=False)
        with pytest.raises(TimeoutError, match="still pending"):
            publisher.publish({"gain": A["gain"]}, partial=True, timeout=0.2)
        assert not pending.done()


def test_timeout_holds_behind_another_thread(publisher):
    reading, go_on = threading.Event(), threading.Event()

    def slow():
        reading.set()
        go_on.wait(60)
        yield from B.items()

    (other := threading.Thread(target=publisher.publish, args=(slow(),))).start()
    reading.wait(60)
    with pytest.raises(TimeoutError, match="Another thread"):
        publisher.publish(A, timeout=0.2)
    go_on.set()
    other.join()


def test_a_source_that_publishes_is_refused(publisher):
    def recursive():
        yield publisher.publish(A)

    with pytest.raises(ckptsync.SyncError, match="within publish"):
        publisher.publish(recursive())
    assert publisher.publish(B).replicas == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_at_once_and_its_close_does_nothing(publisher):
    if not (child := os.fork()):
        refused = 0
        try:
            for use in (lambda: publisher.publish(B), publisher.wait_for, publisher.collect):
                try:
                    use()
                except ckptsync.SyncError as error:
                    refused += "was forked" in str(error)
            publisher.close()
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert publisher.publish(B).replicas == 1


class Unshowable:
    def __repr__(self):
        raise RuntimeError


class Label(str, enum.Enum):  # noqa: UP042
    BEST = "best"


class Step(enum.IntEnum):
    NINE = 9


@pytest.mark.parametrize("name", ["version", "partial", "wait", "timeout", "min_replicas"])
def test_a_bad_argument_is_refused_and_harms_no_later_call(publisher, name):
    for value in (Unshowable(), b"1", [1], torch.ones(2), np.ones(2), float("nan"), -1.5, "\ud800"):
        with pytest.raises(ckptsync.SyncError):
            publisher.publish(B, **{name: value})
    assert publisher.publish(B).version == 2


def test_odd_subclasses_of_good_arguments_work(publisher):
    for given, label in [(Label.BEST, "best"), (np.str_("x"), "x"), (Step.NINE, 9), (np.int64(4), 4)]:
        assert repr(publisher.publish(B, given).version) == repr(label)
    for timeout in (fractions.Fraction(61, 2), np.float32(30), float("inf"), 10**400):
        assert publisher.publish(A, timeout=timeout, min_replicas=np.int8(1), wait=np.True_).replicas == 1
        publisher.wait_for(np.int8(1), timeout)


def test_an_odd_encoding_is_refused_or_works():
    for value in (Unshowable(), np.array(["auto", "fp8"]), None):
        with pytest.raises(ckptsync.SyncError, match="encoding must be"):
            ckptsync.Publisher("tcp://127.0.0.1:0", encoding=value)
    with ckptsync.Publisher("tcp://127.0.0.1:0", encoding=np.str_("fp8")) as publisher:
        with ckptsync.attach(Served(), publisher.address):
            assert repr(publisher.publish(A).encoding) == "'fp8'"
