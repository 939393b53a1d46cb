"""`serve` and `push` run the checks of `doctor` before anything else."""

import os

import pytest
import torch
from typer.testing import CliRunner

import ckptsync
from ckptsync.cli import app
from tests.support.exports import ATTENTION, MLP, Export
from tests.support.models import save_model

ADDRESS = "tcp://127.0.0.1:0"


@pytest.fixture
def serve(monkeypatch):
    """Runs it up to where it would become vLLM. Gives what it said, and vLLM's command if it got that far."""

    def run(folder, *flags):
        commands = []
        monkeypatch.setattr(os, "execve", lambda path, command, environment: commands.extend(command))
        result = CliRunner().invoke(app, ["serve", str(folder), "--from", "tcp://127.0.0.1:5557", *flags])
        assert isinstance(result.exception, type(None) if commands else ckptsync.SyncError), result.exception
        return result.stderr, " ".join(commands)

    return run


def push(path, *flags):
    """What it said, and whether it came to wait for replicas."""
    result = CliRunner().invoke(app, ["push", str(path), "--bind", ADDRESS, "--timeout", "0", *flags])
    assert isinstance(result.exception, ckptsync.SyncError), result.exception
    return result.stderr, isinstance(result.exception, TimeoutError)


def test_an_error_stops_both_unless_the_checks_are_skipped(serve, tmp_path):
    export = Export("fp8-block")
    export.tensors[f"{MLP}.down_proj.weight_scale_inv"][0, 0] = -1
    export.save(tmp_path)
    for said, went_on in (serve(tmp_path), push(tmp_path), push(tmp_path / "model.safetensors")):
        assert f"error [weight-scale-negative]: {MLP}.down_proj.weight_scale_inv" in said
        assert not went_on
    assert push(tmp_path, "--skip-checks")[1]
    assert "serve" in serve(tmp_path, "--skip-checks")[1]
    assert "serve" in serve(tmp_path, "--load-format", "dummy")[1]  # which reads no weights


def test_serve_checks_for_its_own_flags_and_prints_warnings(serve, tmp_path):
    export = Export("fp8-block")
    export.tensors |= {f"{ATTENTION}.{x}_scale": torch.tensor(0.0) for x in "kv"}
    said, command = serve(export.save(tmp_path), "--kv-cache-dtype", "bfloat16")
    assert "warning [kv-scale-zero]" in said
    assert "--kv-cache-dtype bfloat16" in command
    assert "error [kv-scale-zero]" in serve(tmp_path, "--kv_cache_dtype=fp8")[0]
    assert "error [block-cut]" in serve(tmp_path, "-tp", "2")[0]


def test_push_takes_what_a_sync_can_complete(tmp_path):
    export = Export("bf16")
    export.settings = Export("ct-block-kv").settings  # as a trainer saves a model that it dequantized
    assert push(export.save(tmp_path))[1]
    export.config["num_hidden_layers"] = 3
    assert not push(export.save(tmp_path))[1]
    assert push(tmp_path, "--partial")[1]


def test_serve_leaves_unquantized_what_it_is_told_to(serve, tmp_path):
    model = save_model(tmp_path, "dense")
    assert "mlp.down_proj" not in serve(model)[1]
    assert '"model.layers.1.mlp.down_proj"' in serve(model, "--keep", "*.down_proj.weight")[1]
    command = serve(model, "--format", "bf16")[1]
    assert "--load-format ckptsync" in command
    assert "quantization_config" not in command
