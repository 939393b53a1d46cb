import pytest

from tests.support.round_trip_checks import ROUND_TRIPS


@pytest.mark.parametrize("label", ROUND_TRIPS)
def test_on_the_cpu(label):
    ROUND_TRIPS[label]("cpu")
