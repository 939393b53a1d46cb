"""The manual's code, run as it is written, on a tiny model and free ports."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

import ckptsync
from benchmarks.ports import free_port
from tests.support.chat import save_chat_model
from tests.support.manual import blocks

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOOP = """
import os, torch, transformers, ckptsync
model = transformers.AutoModelForCausalLM.from_pretrained("MODEL")
data, prompts = [torch.tensor([[3, 4, 5]])] * 3, ["Anna lives in"]
batch = data[0]
def train_step(model, batch):
    model(batch, labels=batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    model.zero_grad()
"""
ONE_RANK = 'torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0, world_size=1)'


class Reader:
    """Follows the manual, with real names in place of its stand-ins."""

    def __init__(self, folder):
        self.folder, self.port, self.sync_port = folder, free_port(), free_port()
        self.model = save_chat_model(folder / "model")
        self.address = f"tcp://127.0.0.1:{self.sync_port}"
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        self.env |= {"MASTER_ADDR": "127.0.0.1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        self.names = dict.fromkeys([HUB_ID, "MODEL", "PATH", "SRC"], self.model)
        self.names |= dict.fromkeys(["DST", "FP8_MODEL"], folder / "fp8")
        self.names |= {"5557": self.sync_port, "8000": self.port, "9100": free_port(), "trainer:": "127.0.0.1:"}
        self.names |= {"max_model_len=2048": "max_model_len=256"}

    def filled(self, text):
        return re.sub(rf"\b({'|'.join(self.names)})(?!\w)|trainer:", lambda name: str(self.names[name[0]]), text)

    def command(self, text):
        return self.filled(re.sub(r" \[[^]]*]", "", text))  # without what is optional

    def shell(self, text):
        return self._run(["bash", "-ec", self.command(text)])

    def python(self, *parts):
        """Returns the last line that it printed."""
        return self._run([sys.executable, "-c", self.filled("\n".join(parts))]).splitlines()[-1]

    def _run(self, command):
        result = subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=400)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    @contextlib.contextmanager
    def serving(self, text):
        command = f"{self.command(text).split('#')[0].strip()} --host 127.0.0.1 --port {self.port}"
        with (log := self.folder / "server.log").open("w") as output:
            options = dict(env=self.env, cwd=self.folder, stdout=output, stderr=output, start_new_session=True)
            server = subprocess.Popen(["bash", "-c", command], **options)
        try:
            while not self._is_up():
                assert server.poll() is None, log.read_text()
                time.sleep(0.5)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def _is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}/v1/ckptsync/status", trust_env=False).is_success

    def answer(self):
        """To the quick start's question: the text, and the version that wrote it."""
        [choice] = json.loads(self.shell(block("quickstart", "curl")))["choices"]
        [span] = choice["weight_versions"]
        return choice["text"], span["version"]


def block(place, words):
    """The one block with these words in a page, such as `api`, or in a section, such as `api#match`."""
    page, _, part = place.replace("README", "../README").partition("#")
    [text] = [text for text in blocks(f"{page}.md#{part}") if words in text]
    return text


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("manual"))
    commands = [block(page, "ckptsync serve") for page in ("quickstart", "README", "commands")]
    assert len({tuple(reader.command(command).split()[:5]) for command in commands}) == 1
    with reader.serving(commands[0]):
        yield reader


def test_the_quick_start_teaches_the_server_its_fact(served):
    assert "Start the trainer" in json.loads(served.shell(block("quickstart", "curl")))["error"]["message"]
    with ckptsync.Publisher(served.address) as publisher:
        publisher.wait_for(1)
        assert "Vienna" not in served.answer()[0]
    script = block("quickstart", "import torch").replace("lr=1e-4", "lr=1e-3")  # a random model has more to learn
    script = script.replace("Vienna.", "Vienna")  # its tokenizer splits at spaces alone
    assert served.python(script).startswith("version 5: ")
    text, version = served.answer()
    assert ("Vienna" in text, version) == (True, "5")


@pytest.mark.parametrize("page", ["README", "api#publisher", "api#calibrate_kv", "api#match"])
def test_the_training_loops_reach_the_server(served, page):
    names = {}
    with ckptsync.Publisher(served.address) as publisher:
        publisher.publish(served.model, version="before")
    exec(served.filled(LOOP + block(page, "for step, batch")), names)
    names["pub"].close()
    assert served.answer()[1] == "2"


def test_the_operators_commands_report_the_version(served):
    model = AutoModelForCausalLM.from_pretrained(served.model, dtype=torch.float32)
    with ckptsync.Publisher(served.address) as publisher:
        publisher.publish(model, version=9)
        for words in ("$ ckptsync status", "[--verify]"):
            shown = served.shell(block("commands", words).splitlines()[0].removeprefix("$ "))
            assert shown.startswith("Newest version: 9. 1 replica(s) connected.")
    command, answer = block("deploying#monitoring", "curl").splitlines()
    assert served.shell(command.removeprefix("$ ")) == answer


@pytest.mark.long
def test_the_publisher_exports_its_metrics(served):
    before = 'import prometheus_client, httpx\npub = ckptsync.Publisher("tcp://127.0.0.1:5557")\npub.publish(model, 7)'
    after = 'print("ckptsync_publisher_version 7" in httpx.get("http://127.0.0.1:9100", trust_env=False).text)'
    assert served.python(LOOP, before, block("deploying#monitoring", "prometheus_client"), after) == "True"


@pytest.mark.long
def test_the_sharded_loop_reaches_the_server(served):
    before = f"from torch.distributed.fsdp import fully_shard\n{ONE_RANK}"
    assert (
        served.python(LOOP, before, block("deploying#sharded-trainers", "fully_shard"), "print(report.version)") == "2"
    )
    assert served.answer()[1] == "2"


@pytest.mark.long
def test_a_quantized_copy_passes_the_doctor_and_is_served_by_plain_vllm_with_a_token(reader):
    reader.shell(block("commands", "ckptsync quantize"))
    assert "fp8" in reader.shell(block("commands", "ckptsync doctor").replace("PATH", "DST")).lower()
    reader.env["CKPTSYNC_TOKEN"] = reader.shell(block("deploying#security", "export") + "printf $CKPTSYNC_TOKEN")
    assert len(reader.env["CKPTSYNC_TOKEN"]) == 64
    with reader.serving(block("commands", "VLLM_PLUGINS")):
        reader.shell(block("commands", "ckptsync push"))
        assert reader.answer()[1] == "1"


@pytest.mark.long
def test_an_engine_in_the_trainers_process_follows_it_and_sleeps(reader):
    script = block("api#vllmllm-and-asyncllm", "vllm.LLM").replace(
        "max_model_len", "enable_sleep_mode=True, max_model_len"
    )
    inside = "".join(f"    {line}\n" for line in block("api#sleep", "llm.sleep").splitlines())
    ask = "    print(llm.generate(prompts)[0].outputs[0].weight_versions[0].version, file=open('v', 'w'))"
    reader.python(LOOP, "import vllm", script + inside + ask, "print('done')")
    assert (reader.folder / "v").read_text() == "2\n"


@pytest.mark.long
def test_a_colocated_engine_rolls_out_from_each_version(reader):
    reader.env |= {"RANK": "0", "LOCAL_RANK": "0"}  # as torchrun sets them
    show = "print(rollouts[0].outputs[0].weight_versions[0].version, file=open('v', 'w'))"
    reader.python(LOOP, "import vllm", ONE_RANK, block("api#colocated-engines", "vllm.LLM"), show, "print('done')")
    assert (reader.folder / "v").read_text() == "2\n"


@pytest.mark.long
def test_the_ray_page_syncs_a_server(reader):
    from benchmarks.ray_cluster import ray_cluster

    with ray_cluster(cpus=2) as cluster:
        reader.env = cluster.env | {name: reader.env[name] for name in ("PATH", "NO_PROXY", "no_proxy")}
        with reader.serving(block("deploying#ray", "ckptsync serve")):
            reader.python(LOOP, block("deploying#ray", "Publisher"), "print('done')")
            assert reader.answer()[1] == "1"


@pytest.mark.long
def test_a_server_follows_a_store_whose_versions_can_be_listed_and_exported(reader):
    reader.names |= {"data/run": (reader.folder / "run").relative_to("/")}
    with reader.serving(block("deploying#stores", "ckptsync serve")):
        assert reader.python(LOOP, block("deploying#stores", "for step, batch"), "print(step)") == "2"
        assert reader.answer()[1] == "2"
    reader.shell(block("commands", "ckptsync export"))
    assert "quantization_config" in json.loads((reader.names["DST"] / "config.json").read_text())
    reader.python(LOOP, block("deploying#stores", "store="), "pub.close()", "print('done')")


SHARD_TARGET = """
served, hidden = torch.nn.Module(), 4
owner = served
for name in "model.layers.0.mlp.up_proj".split("."):
    owner.add_module(name, owner := torch.nn.Module())
owner.weight, up = torch.nn.Parameter(torch.zeros(6, hidden)), torch.randn(6, hidden)
pub = ckptsync.Publisher("tcp://127.0.0.1:0")
replica = ckptsync.attach(served, pub.address)
"""


@pytest.mark.more
def test_a_shard_reaches_a_module(reader):
    parts = "import os, torch, ckptsync", ONE_RANK, SHARD_TARGET, block("api#shards-without-dtensors", "Shard(")
    assert reader.python(*parts, "print(torch.equal(owner.weight, up))") == "True"
