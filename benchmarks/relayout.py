"""`ckptsync bench` with the tests' kernel, which changes the layout as a GPU's do. Further flags override these."""

import json
import os
import sys
from pathlib import Path

FLAGS = {
    "--engine-args": json.dumps({"worker_cls": "tests.support.relayout.RelayoutWorker"}),
    "--scale": "ue8m0",
    "--methods": "reload-mapped",
    "--workloads": "standard",
    "--rounds": "3",
}

if __name__ == "__main__":
    flags = [word for flag in FLAGS.items() for word in flag]
    environment = os.environ | {"CKPTSYNC_CPU": "1", "PYTHONPATH": str(Path(__file__).parent.parent)}
    os.execve(sys.executable, [sys.executable, "-m", "ckptsync", "bench", *flags, *sys.argv[1:]], environment)
