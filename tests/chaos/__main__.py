"""`make chaos`: kills, freezes, cuts off and puts to sleep.

A trainer publishes without end to three plain modules and a tensor-parallel `ckptsync serve`, each in a network
namespace. In each episode, one process is held at some point of a sync, and a fault strikes it or its peer. The seed
fixes the faults, but not their timing. The silence limit, `timeout` and the wait for redials are shortened.

No label is trusted: a module answers with digests of its tensors, and vLLM's logprobs are compared with a cold start's.
The run looks for mixed versions, stale answers, reused labels, failed requests and hangs. It ends by planting each of
those, and fails unless it finds them. It uses no Ray, kills vLLM only as a whole, and never kills everything at once.

The run has network, mount and process namespaces of its own. However it ends, the kernel removes all that it made.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.chaos.network import isolated, why_not


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the faults, though not the timing")
    parser.add_argument("--faults", type=int, default=200, help="at least this many")
    parser.add_argument("--workers", type=int, choices=[1, 2], default=2, help="of the vLLM server")
    parser.add_argument("--no-vllm", action="store_true", help="plain modules only")
    parser.add_argument("--out", type=Path, default=Path("out/chaos"), help="for the logs and the summary")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside and os.getpid() == 1:
        from tests.chaos.run import run

        return run(args.seed, args.faults, 0 if args.no_vllm else args.workers, args.out.absolute())
    if reason := why_not():
        return reason
    try:
        command = isolated(sys.executable, "-m", "tests.chaos", "--inside", *sys.argv[1:])
        return subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True).returncode
    except KeyboardInterrupt:
        return 130


sys.exit(main())
