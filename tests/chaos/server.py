"""`ckptsync serve` under streaming load, with every token checked against a version that was sent with its label."""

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

from tests.chaos import record
from tests.chaos.actors import FIRST_SYNC
from tests.chaos.record import START, WORK, Event, checkpoint_of, violation
from tests.chaos.references import REQUESTS, SAMPLING, signature
from tests.support.nursery import freeze

PATIENCE_S = 120
# A stream's cache is rebuilt in one pass after a commit, which rounds otherwise than token by token. A probe has none.
TOLERANCE = {"stream": 0.06, "probe": 0.0}
LOAD = [("stream", 0.6), ("stream", 0.6), ("probe", 0.2)]  # clients, with their longest rest

NO_WORD = "has said yet which weights are current"


class Server:
    def __init__(self, machine, address, workers, references, log):
        self.machine, self.name = machine, machine.name
        self._address, self._workers, self._references, self._log = address, workers, references, log
        self._counts, self._lock, self.worst = collections.Counter(), threading.Lock(), 0.0

    def start(self):
        socket, self._version, self._killed = WORK / f"http-{time.monotonic_ns()}", None, threading.Event()
        command = ["nsenter", f"--net={self.machine.namespace}", sys.executable, "-m", "ckptsync", "serve"]
        command += [checkpoint_of(0), "--from", self._address, "--uds", socket, "--skip-tokenizer-init"]
        command += ["--max-model-len=1024", "--max-num-seqs=8", "--disable-uvicorn-access-log"]
        command += [f"--tensor-parallel-size={self._workers}", "--enable-sleep-mode"]
        env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # for the routes that sleep and wake
        self._process = subprocess.Popen(command, env=env, stdout=self._log, stderr=self._log, start_new_session=True)
        fresh = httpx.Limits(max_keepalive_connections=0)  # the server may close an idle one just as it is used again
        self.tag, transport = f"unix:{socket}", httpx.HTTPTransport(uds=str(socket), limits=fresh)
        self._http = httpx.Client(transport=transport, base_url="http://vllm", timeout=PATIENCE_S)
        for load in LOAD:
            threading.Thread(target=self._ask, args=(self._http, self.tag, self._killed, *load), daemon=True).start()

    def status(self):
        """The version is None until it listens."""
        assert self._process.poll() is None, f"The server died by itself. See {self._log.name}."
        with self._lock:
            counts, self._counts = self._counts, collections.Counter()
        return self._version, counts

    def label(self):
        """Also while it sleeps."""
        return self._http.get("/v1/ckptsync/status").raise_for_status().json()["version"]

    def freeze(self, part):
        """The front end, the core, all of it, or one worker. A lone worker is in the core."""
        front = psutil.Process(self._process.pid)
        family = front.children(recursive=True)
        [core] = [process for process in family if "EngineCor" in process.name()]
        workers = [process for process in family if "Worker" in process.name()] or [core]
        assert len(workers) == self._workers, family
        choices = [("front end", [front]), ("core", [core]), ("whole", [front, *family])]
        choices += [("worker", [worker]) for worker in workers]
        what, self._frozen = choices[part % len(choices)]
        freeze(*self._frozen)
        with self._lock:
            self._counts[f"freeze of vllm: {what}"] += 1

    def thaw(self):
        for process in self._frozen:
            process.resume()

    def sleep(self, level, part):
        """vLLM's default mode would abort the running requests."""
        self._http.post("/sleep", params=dict(level=level, mode=["keep", "wait"][part % 2])).raise_for_status()

    def wake(self, part):
        """At once, or with time for a commit between the weights and the cache."""
        assert self._is_sleeping(), "A commit woke the engine."
        if part % 3 == 0:
            self._http.post("/wake_up", params=dict(tags="weights")).raise_for_status()
            time.sleep(random.uniform(0, 0.6))
        self._http.post("/wake_up").raise_for_status()

    def _is_sleeping(self):
        return self._http.get("/is_sleeping").raise_for_status().json()["is_sleeping"]

    def kill(self, part=0, announced=True):
        if announced:
            self._killed.set()
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def restart(self):
        self.start()

    def _ask(self, http, tag, killed, kind, rest_s):
        while not killed.wait(0.1):
            with contextlib.suppress(httpx.TransportError):
                http.get("/health")
                self._advance(START, killed)
                break
        while not killed.is_set():
            try:
                self._request(http, tag, kind, killed)
            except Exception as error:
                if not killed.is_set():
                    violation("failed request", self.name, repr(error))
            killed.wait(random.uniform(0, rest_s))

    def _advance(self, version, killed):
        with self._lock:
            if not killed.is_set():
                self._version = max(self._version or START, version)

    def _request(self, http, tag, kind, killed):
        prompt, tokens = REQUESTS[kind]
        body = SAMPLING | dict(prompt=prompt, max_tokens=tokens, stream=True)
        body |= dict(return_tokens_as_token_ids=True, return_weight_versions=True)
        began = record.now()
        with http.stream("POST", "/v1/completions", json=body) as response:
            if response.status_code == 503:
                refusal = response.read().decode()
                assert FIRST_SYNC in refusal or NO_WORD in refusal, refusal
                record.note(Event(began, "refusal", self.name, [tag]))
                return
            lines = response.raise_for_status().iter_lines()
            chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
        steps = [step for chunk in chunks for step in chunk["logprobs"]["top_logprobs"]]
        spans = chunks[-1]["weight_versions"]
        labelled = [position for span in spans for position in range(span["start"], span["end"])]
        assert (chunks[-1]["finish_reason"], len(steps), labelled) == ("length", tokens, [*range(tokens)]), chunks[-1]

        seen = [signature({int(key.removeprefix("token_id:")): value for key, value in s.items()}) for s in steps]
        for span in spans:
            label = None if span["version"] in (None, "default") else int(span["version"])
            version = self._identify(label, kind, seen, slice(span["start"], span["end"]))
            record.note(Event(began, "answer", self.name, [tag], version, label))
            self._advance(version, killed)
        with self._lock:
            self._counts.update({f"vLLM {kind}s": 1, "vLLM tokens": tokens, "streams across a commit": len(spans) > 1})

    def _identify(self, label, kind, seen, span):
        """Of the versions that were sent with this label, the last whose logprobs these are."""

        def gap_to(version):
            expected = self._references[version.content][kind]
            return distance(*([value for step in steps[span] for value in step] for steps in (seen, expected)))

        version = min(reversed(record.versions_sent_as(label)), key=gap_to)
        if not (gap := gap_to(version)) <= TOLERANCE[kind]:
            details = f"{kind} tokens {span.start} to {span.stop - 1} of {version} are off by {gap:.3g}"
            violation("mixed version", self.name, details)
        self.worst = max(self.worst, gap)
        return version


def distance(first, second):
    """NaN if either has one."""
    gaps = [abs(a - b) for a, b in zip(first, second, strict=True)]
    return max(gaps) + 0 * sum(gaps)
