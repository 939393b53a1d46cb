"""Many syncs over real sockets, with both sides in this process. `python -m tests.protocol.soak` prints a JSON line."""

import contextlib
import gc
import json
from collections import Counter

import psutil

import ckptsync
from tests.support.modules import Served, assert_holds, nudged, weights

SYNCS, ROUND = 5000, 500
ADDRESS = "tcp://127.0.0.1:0"


def usage():
    gc.collect()
    process = psutil.Process()
    return {
        "RSS MiB": round(process.memory_info().rss / 2**20, 1),
        "objects": len(gc.get_objects()),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def soak():
    """One publisher and one replica stay throughout. A second replica is attached anew for every hundred syncs."""
    states = [weights(1)]
    for seed in range(6):
        states.append(nudged(states[-1], seed))
    states.append(weights(2))  # too far from the others for a delta
    steady, returning, other = Served(), Served(), Served()
    encodings, samples = Counter(), {}
    with contextlib.ExitStack() as exits:
        publisher = exits.enter_context(ckptsync.Publisher(ADDRESS))
        unquantized = exits.enter_context(ckptsync.Publisher(ADDRESS, encoding="bf16"))
        exits.enter_context(ckptsync.attach(steady, publisher.address))
        exits.enter_context(ckptsync.attach(other, unquantized.address))
        for first in range(0, SYNCS, 100):
            with ckptsync.attach(returning, publisher.address):
                publisher.wait_for(2, timeout=60)
                for sync in range(first, first + 100):
                    state = states[sync % len(states)]
                    report = publisher.publish(state, wait=False).result() if sync % 3 else publisher.publish(state)
                    encodings[report.encoding] += 1
                    if sync % 5 == 4:
                        encodings[unquantized.publish(state).encoding] += 1
                for module in (steady, returning, other):
                    assert_holds(module, state)
                if (first + 100) % ROUND == 0:
                    samples[first + 100] = usage()
    return {"encodings": encodings, "samples": samples}


if __name__ == "__main__":
    print(json.dumps(soak()))
