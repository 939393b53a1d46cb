"""On a GPU, a step costs what changed: not the number of tensors, nor the model. metered_gpu.py says what counts."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import metered_gpu

pytestmark = pytest.mark.more

SMALL, LARGE, MANY = (4, 1), (4, 10), (40, 1)  # layers, and blocks in each


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, multiprocessing.context.SpawnContext(), metered_gpu.start) as pool:
        yield pool


@pytest.fixture(scope="module")
def cost(child):
    return functools.cache(lambda *model, **room: child.submit(metered_gpu.cost_of_a_step, *model, **room).result())


def test_the_meter_counts_launches_blocking_calls_and_bytes(child):
    assert child.submit(metered_gpu.cost_of_known_calls).result() == {
        "host": (0, 0, 0),
        "view": (0, 0, 0),
        "arithmetic": (2, 0, 0),
        "download": (1, 1, 1024),
        "pinned upload": (1, 0, 1024),
        "nonzero": (1, 1, 8),
        "wait": (0, 1, 0),
        "kernel": (2, 0, 1024),
        "thread": (1, 1, 1024),
    }


@pytest.mark.parametrize("models", [(SMALL, LARGE), (LARGE, MANY), (SMALL, MANY)], ids=["model", "tensors", "both"])
def test_ten_times_as_much_with_the_same_changes_costs_at_most_half_as_much_again(cost, models):
    less, more = (cost(*model) for model in models)
    print(*(f"{side}'s {measure}: {less[side, measure]}, then {n}" for (side, measure), n in more.items()), sep="\n")
    assert min(less.values()) > 0
    assert {key: (less[key], count) for key, count in more.items() if count > 1.5 * less[key]} == {}


@pytest.mark.long
def test_a_step_on_shards_costs_what_it_does_on_whole_tensors(cost):
    assert cost(*LARGE, in_shards=True) == cost(*LARGE)


def test_a_copy_that_does_not_fit_the_device_crosses_the_bus_at_every_step(cost):
    assert cost(*SMALL, room=0)["trainer", "bytes"] - cost(*SMALL)["trainer", "bytes"] > 4 * 128 * 128
