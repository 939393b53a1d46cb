"""The commands for users of checkpoint-engine, taken from docs/frameworks.md."""

import shlex
import subprocess
import sys

import pytest
from safetensors.torch import save_file
from typer.testing import CliRunner

import ckptsync
from benchmarks.ports import free_port
from ckptsync.cli import app
from tests.support.engines import Server, Setup, served_logprobs
from tests.support.manual import blocks
from tests.support.modules import Served, assert_holds, weights

PAGE = "frameworks.md#coming-from-checkpoint-engine"


@pytest.fixture
def address():
    return f"tcp://127.0.0.1:{free_port()}"


def command(name, address, model_path):
    commands = [shlex.split(block) for block in blocks(PAGE, "sh", address)]
    [words] = [words[1:] for words in commands if words[:2] == ["ckptsync", name]]
    return [word.replace("$MODEL_PATH", str(model_path)) for word in words]


def run_python(address, **names):
    [code] = blocks(PAGE, "python", address)
    exec(code, names)


def test_the_command_and_the_calls_sync_a_module(address, tmp_path):
    save_file(weights(1), tmp_path / "model.safetensors")
    with ckptsync.attach(module := Served(), address) as replica:
        result = CliRunner().invoke(app, command("push", address, tmp_path))
        assert result.exit_code == 0, result.exception
        assert replica.version == "my-checkpoint-iter-0"
        assert_holds(module, weights(1))

        run_python(address, model_path=tmp_path, named_tensors=weights(2))
        assert replica.version == "iter-1"
        assert_holds(module, weights(2))


@pytest.mark.long
def test_the_commands_and_the_calls_give_a_cold_start_in_a_real_server(address, zoo, tmp_path):
    setup, program = Setup("dense"), [sys.executable, "-m", "ckptsync"]
    model_path = zoo.bf16(setup, "A")
    with Server([*program, *command("serve", address, model_path)], tmp_path / "log") as server:
        subprocess.run([*program, *command("push", address, model_path)], check=True, timeout=300)
        assert served_logprobs(server.complete()) == zoo.cold(setup, "A").logprobs

        run_python(address, model_path=model_path, named_tensors=zoo.tensors(setup, "B"))
        assert served_logprobs(server.complete()) == zoo.cold(setup, "B").logprobs
