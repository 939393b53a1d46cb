"""Real vLLM engines on tiny models, and the oracle that they are held to."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import httpx
import torch

import ckptsync
from benchmarks.ports import free_port
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.selftest import forks
from ckptsync.selftest.engine import PROMPT, observe, shut_down
from ckptsync.selftest.engine import Observation as Observation
from ckptsync.selftest.engine import ThreadedEngine as DataParallel
from ckptsync.selftest.models import kv_scales
from ckptsync.vllm_release import installed_release
from tests.support.models import save_model, take_small_step, tensors_of

ENGINE = dict(
    skip_tokenizer_init=True,
    max_model_len=1024,
    max_num_seqs=8,
    kv_cache_memory_bytes=64 << 20,
    worker_extension_cls="tests.support.witness.Witness",
)
KV_SCALES = {"A": (0.02, 0.03), "B": (0.05, 0.011)}


@dataclass(frozen=True)
class Setup:
    kind: str
    tp: int = 1
    relayout: bool = False
    fp8_kv: bool = False
    dtype: str = "bfloat16"
    graphs: bool = False
    pp: int = 1
    dp: int = 1
    ep: bool = False

    def __str__(self):
        marks = {f"{name}{size}": size > 1 for name, size in dict(tp=self.tp, pp=self.pp, dp=self.dp).items()}
        marks |= {"ep": self.ep, "relayout": self.relayout, "fp8kv": self.fp8_kv, "graphs": self.graphs}
        return "-".join([self.kind, *(mark for mark, on in marks.items() if on), *{self.dtype} - {"bfloat16"}])

    @property
    def args(self):
        args = ENGINE | dict(tensor_parallel_size=self.tp, kv_cache_dtype="fp8" if self.fp8_kv else "auto")
        args |= dict(pipeline_parallel_size=self.pp, data_parallel_size=self.dp, enable_expert_parallel=self.ep)
        if self.relayout and self.kind in ("narrow", "sliver"):
            args |= dict(moe_backend="triton" if installed_release() == "0.34" else "ckptsync_cpu")
        if self.graphs:  # without torch.compile, whose tuning may differ from one start to the next
            args |= dict(compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"), gpu_memory_utilization=0.3)
        return args | ({"worker_cls": "benchmarks.relayout_worker.RelayoutWorker"} if self.relayout else {})


def assert_same(live, cold):
    for live_rank, cold_rank in zip(live.contents, cold.contents, strict=True):
        assert live_rank == cold_rank, sorted(live_rank.items() ^ cold_rank.items())[:10]
    assert live.logprobs == cold.logprobs


def assert_small_steps_are_patches(llm, zoo, setup):
    """From A to A+ and back. Between staging and commit, the engine must still be the version before."""
    before, addresses = [], llm.collective_rpc("addresses")
    assert zoo.cold(setup, "A").logprobs != zoo.cold(setup, "A+").logprobs
    with (
        ckptsync.Publisher("tcp://127.0.0.1:0", encoding="delta") as publisher,
        ckptsync.attach(target_of(llm), publisher.address) as replica,
    ):
        publisher.publish(zoo.bf16(setup, "A"))
        engine = replica._agent.engine
        pause = engine.pause

        def observe_and_pause(*args):
            before.append(observe(llm))
            return pause(*args)

        engine.pause = observe_and_pause
        for old, new in [("A", "A+"), ("A+", "A")]:
            report = publisher.publish(zoo.bf16(setup, new))
            assert (report.commit, report.commit_reason) == ("patch", None)
            assert 0 < report.write_s < report.pause_s
            assert_same(before.pop(), zoo.cold(setup, old))
            assert_same(observe(llm), zoo.cold(setup, new))
            assert llm.collective_rpc("addresses") == addresses


def counting(publisher, replica):
    """`publish`, with the label after the replica's. A default label would depend on the tests that ran before."""

    def publish(source, version=None, **options):
        return publisher.publish(source, (replica.version or 1) + 1 if version is None else version, **options)

    return publish


def use_fork_server():
    """Engines made in this process fork from one that has imported vLLM. Servers still spawn theirs."""
    forks.use_fork_server("tests.support.preloaded")


def target_of(llm):
    """What `ckptsync.attach` takes."""
    return llm.target if isinstance(llm, DataParallel) else llm


@contextlib.contextmanager
def running(**args):
    from vllm import LLM

    if os.environ["CKPTSYNC_CPU"] == "1":
        use_fork_server()
    if args.get("data_parallel_size", 1) > 1:
        with contextlib.closing(DataParallel(**args)) as engines:
            yield engines
        return
    llm = LLM(**args)
    try:
        yield llm
    finally:
        shut_down(llm.llm_engine.engine_core)


def start_in_process(args):
    """Makes an engine that raises its own errors. It leaves torch patched, so call it in a child process."""
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    LLM(**args)


def start_up_error(**args):
    """Why an engine does not start."""
    use_fork_server()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        error = pool.submit(start_in_process, ENGINE | args).exception()
    assert isinstance(error, ckptsync.SyncError)
    return str(error)


class Zoo:
    """Versions "A" and "B" of each tiny model, and what stock vLLM holds after a cold start from each.

    Version "A+" is a small step away from "A".
    """

    def __init__(self, root):
        self.root = root
        self.bf16, self.fp8, self.cold = map(functools.cache, (self._bf16, self._fp8, self._cold))

    def _bf16(self, setup, version):
        extra = kv_scales(*KV_SCALES[version[0]]) if setup.fp8_kv and setup.kind != "mla" else None
        folder = self.root / f"{setup}-{version}"
        save_model(folder, setup.kind, "AB".index(version[0]), extra, dtype=getattr(torch, setup.dtype))
        if version == "A+":
            take_small_step(folder, powers_of_two=setup.relayout)
        return folder

    def _fp8(self, setup, version):
        folder = self.root / f"{setup}-{version}-fp8"
        # A GPU's kernels differ in the scales that they want, but all take UE8M0 from a checkpoint that has it.
        scale = "ue8m0" if setup.relayout or setup.graphs else "float"
        quantize_checkpoint(self.bf16(setup, version), folder, scale=scale)
        return folder

    def _cold(self, setup, version):
        with running(model=str(self.fp8(setup, version)), **setup.args) as llm:  # no setting of ckptsync's
            return observe(llm)

    def tensors(self, setup, version):
        return tensors_of(self.bf16(setup, version))

    def start(self, setup, how, **args):
        """An engine that can be attached, started from version A or from dummy weights."""
        if how == "fp8":  # through vLLM's own loader
            args |= dict(model=str(self.fp8(setup, "A")), weight_transfer_config={"backend": "ckptsync"})
            return running(**setup.args | args)
        args |= {"load_format": "dummy"} if how == "dummy" else {}
        return running(**ckptsync.vllm_args(self.bf16(setup, "A"), **setup.args | args))


class Server:
    """A `serve` command in a process group of its own."""

    def __init__(self, command, log, env=None):
        port, self.log = free_port(), log
        flags = f"--host 127.0.0.1 --port {port} --skip-tokenizer-init --max-model-len 1024 --max-num-seqs 8"
        with open(log, "w") as output:
            self.process = subprocess.Popen(
                [*map(str, command), *flags.split()],
                env=os.environ | (env or {}),
                cwd=log.parent,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    @classmethod
    def ckptsync(cls, model, address, log, *flags, env=None):
        return cls([sys.executable, "-m", "ckptsync", "serve", model, "--from", address, *flags], log, env)

    def wait_for(self, publisher):
        while self.process.poll() is None:
            with contextlib.suppress(TimeoutError):
                return publisher.wait_for(1, timeout=1)
        raise AssertionError(f"The server died:\n{self.log.read_text()}")

    def status(self):
        return self.http.get("/v1/ckptsync/status").raise_for_status().json()

    def wait_until_up(self):
        """It need not answer requests yet."""
        while self.process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                return self.status()
            time.sleep(0.1)
        raise AssertionError(f"The server died:\n{self.log.read_text()}")

    def request(self, **fields):
        body = dict(prompt=PROMPT, max_tokens=4, temperature=0, ignore_eos=True, logprobs=5)
        return body | dict(return_tokens_as_token_ids=True, return_weight_versions=True) | fields

    def complete(self, **fields):
        return self.http.post("/v1/completions", json=self.request(**fields))

    def stream(self, **fields):
        with self.http.stream("POST", "/v1/completions", json=self.request(stream=True, **fields)) as response:
            response.raise_for_status()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))["choices"][0]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def served_logprobs(response):
    """In the form that `observe` gives."""
    steps = response.raise_for_status().json()["choices"][0]["logprobs"]["top_logprobs"]
    return [sorted([int(token.removeprefix("token_id:")), value] for token, value in step.items()) for step in steps]
