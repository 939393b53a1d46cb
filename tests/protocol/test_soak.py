import json
import subprocess
import sys

import pytest

# Over 3,500 syncs or more, so 1.5 KiB a sync or one object in ten syncs. The allocator alone moves RSS by 3 MiB.
GROWTH = {"RSS MiB": 5, "objects": 300, "threads": 0, "descriptors": 0}


@pytest.mark.long
def test_5000_syncs_leave_memory_objects_threads_and_descriptors_flat():
    result = json.loads(subprocess.check_output([sys.executable, "-m", "tests.protocol.soak"]))
    print(result)
    assert result["encodings"].keys() == {"delta", "fp8", "bf16"}
    samples = list(result["samples"].values())
    for what, allowed in GROWTH.items():  # the better of two samples, since one may catch a version in transit
        early, late = (max(s[what] for s in samples[:2]), min(s[what] for s in samples[-2:]))
        assert late - early <= allowed, f"{what}: {[sample[what] for sample in samples]}"
