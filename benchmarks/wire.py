"""Bytes on the wire for one step of the standard workload, and of denser ones, against full BF16."""

import json

import ckptsync
from benchmarks.workload import Trainer, served_module
from ckptsync.bench.workload import STEP


def measure(trainer, step):
    before = trainer.version()
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher:
        with ckptsync.attach(served_module(before), publisher.address):
            publisher.publish(before)
            trainer.step(step)
            after = trainer.version()
            report = publisher.publish(after)
    values = sum(weight.numel() for weight in after.values())
    return {
        "step": step,
        "BF16 values changed": round(sum(int((before[n] != after[n]).sum()) for n in after) / values, 4),
        "wire bytes": report.wire_bytes,
        "times smaller than BF16": round(2 * values / report.wire_bytes),
    }


if __name__ == "__main__":
    model = Trainer(layers=2, hidden=2048)
    print(json.dumps([measure(model, step) for step in (STEP, 2e-6, 1e-5)], indent=2))
