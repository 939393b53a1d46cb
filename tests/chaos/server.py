"""`ckptsync serve` under streaming load, with every token checked against the version that it is labelled with."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import httpx
import psutil

from tests.chaos.record import WORK, Label, checkpoint_of, violation
from tests.chaos.references import REQUESTS, SAMPLING, signature
from tests.support.nursery import freeze

PATIENCE_S = 120
# A stream's cache is rebuilt in one pass after a commit, which rounds otherwise than token by token. A probe has none.
TOLERANCE = {"stream": 0.06, "probe": 0.0}
LOAD = [("stream", 0.6), ("stream", 0.6), ("probe", 0.2)]  # clients, with their longest rest


class Server:
    def __init__(self, machine, address, references, log):
        self.machine, self.name = machine, machine.name
        self._address, self._references, self._log = address, references, log
        self._counts, self._lock, self.worst = collections.Counter(), threading.Lock(), 0.0

    def start(self):
        socket, self._label, self._killed = WORK / f"http-{time.monotonic_ns()}", None, threading.Event()
        command = ["nsenter", f"--net={self.machine.namespace}", sys.executable, "-m", "ckptsync", "serve"]
        command += [checkpoint_of(0), "--from", self._address, "--uds", socket, "--skip-tokenizer-init"]
        command += ["--max-model-len=1024", "--max-num-seqs=8", "--disable-uvicorn-access-log"]
        self._process = subprocess.Popen(command, stdout=self._log, stderr=self._log, start_new_session=True)
        self.pid = self._process.pid
        http = httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), base_url="http://vllm", timeout=PATIENCE_S)
        for load in LOAD:
            threading.Thread(target=self._ask, args=(http, self._killed, *load), daemon=True).start()

    def status(self):
        """The label is None until it has started."""
        assert self._process.poll() is None, f"The server died by itself. See {self._log.name}."
        with self._lock:
            counts, self._counts = self._counts, collections.Counter()
        return self._label, counts

    def freeze(self, part):
        front = psutil.Process(self.pid)
        self._frozen = [[front], front.children(), [front, *front.children()]][part % 3]
        freeze(*self._frozen)

    def thaw(self):
        for process in self._frozen:
            process.resume()

    def kill(self, part=0, announced=True):
        if announced:
            self._killed.set()
        os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def restart(self):
        self.start()

    def _ask(self, http, killed, kind, rest_s):
        while not killed.wait(0.5):
            with contextlib.suppress(httpx.TransportError):
                if http.get("/health").is_success:
                    break
        while not killed.wait(random.uniform(0, rest_s)):
            try:
                self._request(http, kind, killed)
            except Exception as error:
                if not killed.is_set():
                    violation("failed request", self.name, repr(error))

    def _request(self, http, kind, killed):
        prompt, tokens = REQUESTS[kind]
        body = SAMPLING | dict(prompt=prompt, max_tokens=tokens, stream=True)
        body |= dict(return_tokens_as_token_ids=True, return_weight_versions=True)
        with http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
        steps = [step for chunk in chunks for step in chunk["logprobs"]["top_logprobs"]]
        spans = chunks[-1]["weight_versions"]
        labels = [Label.parse(span["version"]) for span in spans for _ in range(span["start"], span["end"])]
        assert (chunks[-1]["finish_reason"], len(steps), len(labels)) == ("length", tokens, tokens), chunks[-1]

        for position, (label, step) in enumerate(zip(labels, steps, strict=True)):
            seen = signature({int(token.removeprefix("token_id:")): value for token, value in step.items()})
            if not (gap := distance(seen, self._references[label.content][kind][position])) <= TOLERANCE[kind]:
                violation("mixed version", self.name, f"{kind} token {position} of {label} is off by {gap:.3g}")
            self.worst = max(self.worst, gap)
        with self._lock:
            if not killed.is_set():
                self._label = labels[-1]
            self._counts.update({f"vLLM {kind}s": 1, "vLLM tokens": tokens, "streams across a commit": len(spans) > 1})


def distance(first, second):
    """NaN if either has one."""
    gaps = [abs(a - b) for a, b in zip(first, second, strict=True)]
    return max(gaps) + 0 * sum(gaps)
