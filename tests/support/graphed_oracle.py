"""The oracle on vLLM with CUDA graphs on. vLLM picks its platform once a process, so this is a program."""

import sys
from pathlib import Path

import torch

import ckptsync
from tests.support.engines import Setup, Zoo, assert_same, observe


def main(kind, folder, device):
    zoo, setup = Zoo(Path(folder)), Setup(kind, graphs=True)
    cold = {version: zoo.cold(setup, version) for version in "AB"}
    assert cold["A"].logprobs != cold["B"].logprobs
    with zoo.start(setup, "fp8") as llm:
        addresses, graphs = llm.collective_rpc("addresses"), llm.collective_rpc("graphs_captured")
        for encoding in ("bf16", "fp8", "delta"):
            with ckptsync.Publisher("tcp://127.0.0.1:0", encoding=encoding) as pub, ckptsync.attach(llm, pub.address):
                for version in "ABA":
                    pub.publish({name: t.to(torch.device(device)) for name, t in zoo.tensors(setup, version).items()})
                    assert_same(observe(llm), cold[version])
        assert llm.collective_rpc("addresses") == addresses
        assert llm.collective_rpc("graphs_captured") == graphs
    print(f"The oracle held, with {sum(graphs)} graphs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
