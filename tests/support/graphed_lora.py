"""The oracle for an adapter in vLLM's slot, with CUDA graphs on. It is a program, as `graphed_oracle` is."""

import sys
from pathlib import Path

import ckptsync
from tests.support.adapted import LORA, adapted, observe_with, step
from tests.support.engines import Setup, Zoo, assert_same, observe, running

ARGS = LORA | dict(lora_split_k_reduction="kernel")  # by default, sums come in any order


def main(folder, device):
    zoo, setup, model = Zoo(Path(folder)), Setup("dense", graphs=True), adapted().to(device)
    with (
        running(model=str(zoo.fp8(setup, "A")), **setup.args | ARGS) as stock,
        zoo.start(setup, "fp8", **ARGS) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        addresses, graphs = llm.collective_rpc("addresses"), llm.collective_rpc("graphs_captured")
        for _ in range(3):
            step(model)
            before = observe(llm).logprobs
            assert publisher.publish(model).commit == "patch"
            assert_same(live := observe(llm), observe_with(stock, model, Path(folder)))
            assert live.logprobs != before
        assert llm.collective_rpc("addresses") == addresses
        assert llm.collective_rpc("graphs_captured") == graphs
    print(f"The oracle held, with {sum(graphs)} graphs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
