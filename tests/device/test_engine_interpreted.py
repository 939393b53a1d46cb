import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import interpreter
from tests.support.interpreted_engine import SETUP, check


@pytest.mark.long
def test_an_engine_reserves_before_sizing_its_cache_stays_inside_and_releases_at_a_sleep(zoo):
    folders, cold = ({version: get(SETUP, version) for version in ("A", "A+")} for get in (zoo.bf16, zoo.cold))
    with ProcessPoolExecutor(1, multiprocessing.context.SpawnContext(), interpreter.start) as child:
        child.submit(check, folders, cold).result()
