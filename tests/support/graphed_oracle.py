"""The oracle on vLLM with CUDA graphs on. vLLM picks its platform once a process, so this is a program."""

import sys
from dataclasses import dataclass
from pathlib import Path

import ckptsync
from ckptsync.selftest.forks import use_fork_server
from tests.support.engines import Setup, Zoo, assert_same, observe


@dataclass(frozen=True)
class OnGpu(Setup):
    """With `defaults`, vLLM compiles the model and takes all of the GPU's memory."""

    graphs: bool = True
    defaults: bool = False

    @property
    def args(self):
        args = super().args | dict(gpu_memory_utilization=0.02, enable_sleep_mode=True)
        if self.defaults:
            for name in ("compilation_config", "gpu_memory_utilization", "kv_cache_memory_bytes", "enable_sleep_mode"):
                del args[name]
        return args


def main(kind, folder, settings):
    use_fork_server()
    zoo, setup = Zoo(Path(folder)), OnGpu(kind, defaults=settings == "defaults")
    cold = {version: zoo.cold(setup, version) for version in ("A", "A+", "B")}
    assert cold["A+"].logprobs != cold["A"].logprobs != cold["B"].logprobs
    on_gpu = {version: {name: t.cuda() for name, t in zoo.tensors(setup, version).items()} for version in cold}

    with zoo.start(setup, "bf16" if kind == "dense" else "fp8") as llm:
        assert_same(observe(llm), cold["A"])
        addresses, graphs = llm.collective_rpc("addresses"), llm.collective_rpc("graphs_captured")
        for encoding in ("bf16", "fp8", "delta"):
            with ckptsync.Publisher("tcp://127.0.0.1:0", encoding=encoding) as pub, ckptsync.attach(llm, pub.address):
                for version in "ABA":
                    pub.publish(on_gpu[version])
                    assert_same(observe(llm), cold[version])

        with ckptsync.Publisher("tcp://127.0.0.1:0") as pub, ckptsync.attach(llm, pub.address):
            pub.publish(on_gpu["A"])
            for version in ("A+", "A"):
                report = pub.publish(on_gpu[version])
                assert (report.commit, report.commit_reason) == ("patch", None)
                assert_same(observe(llm), cold[version])
            for level, version in [] if setup.defaults else [(1, "A+"), (2, "B"), (2, None)]:
                llm.sleep(level)
                if version:
                    pub.publish(on_gpu[version])
                llm.wake_up()
                assert_same(observe(llm), cold[version or "B"])
        assert llm.collective_rpc("addresses") == addresses
        assert llm.collective_rpc("graphs_captured") == graphs
    print(f"The oracle held, with {sum(graphs)} graphs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
