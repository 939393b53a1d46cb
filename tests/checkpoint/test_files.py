"""Reading safetensors files, and above all one that is larger than memory. Most of such a file is a hole here."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import ckptsync
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.files import read_headers, read_tensors, weight_files
from ckptsync.cli import app
from ckptsync.selftest.engine import observe
from tests.support.engines import Setup, assert_same, running
from tests.support.exports import MLP, Export, doctor
from tests.support.models import save_model, tensors_of
from tests.support.modules import as_bytes

BALLAST = "model.rotary_emb.inv_freq"  # a name that every loader passes over


@pytest.fixture
def enlarge():
    """Adds a tensor of twice the size of memory and swap to a folder's one file."""
    memory = sum(map(int, re.findall(r"(?:MemTotal|SwapTotal): +(\d+)", Path("/proc/meminfo").read_text()))) << 10
    files = []

    def enlarge(folder):
        files.append(file := folder / "model.safetensors")
        content = file.read_bytes()
        base = 8 + int.from_bytes(content[:8], "little")
        header, end = json.loads(content[8:base]), len(content) - base
        header[BALLAST] = dict(dtype="F32", shape=[memory // 2], data_offsets=[end, end + 2 * memory])
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(file, "wb") as output:
            output.write(len(text).to_bytes(8, "little") + text + content[base:])
            output.truncate(8 + len(text) + end + 2 * memory)
        return folder

    yield enlarge
    for file in files:  # a tool that copies old test folders might fill the holes
        file.unlink()


def cli(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


@pytest.mark.parametrize("mapped", [False, True])
def test_tensors_come_back_as_they_were_saved_and_writing_to_them_leaves_the_file_alone(mapped, tmp_path):
    values = torch.arange(48, dtype=torch.uint8)
    dtypes = (torch.float64, torch.bfloat16, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
    saved = {str(dtype): values.clone().view(dtype).view(2, -1) for dtype in dtypes}
    saved |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    save_file(saved, file := tmp_path / "model.safetensors")
    before, found = file.read_bytes(), dict(read_tensors([file], mapped))
    for tensors in (found, read_headers([file])):
        assert {n: (t.dtype, t.shape) for n, t in tensors.items()} == {n: (t.dtype, t.shape) for n, t in saved.items()}
    assert all(torch.equal(found[str(dtype)].view(torch.uint8).flatten(), values) for dtype in dtypes)
    assert found["scalar"].add_(1) == 4
    assert file.read_bytes() == before


def test_a_file_that_is_cut_short_while_it_is_read_is_named(tmp_path):
    save_file({"a": torch.ones(4), "b": torch.ones(4)}, file := tmp_path / "model.safetensors")
    tensors = read_tensors([file])
    next(tensors)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ckptsync.SyncError, match=r"Cannot read .*model.safetensors: it ends within b"):
        next(tensors)


def test_a_file_larger_than_memory_is_examined_pushed_and_exported(enlarge, tmp_path):
    quantize_checkpoint(src := save_model(tmp_path / "src", "dense"), tmp_path / "fp8")
    assert doctor(enlarge(src)).status == 0
    assert ckptsync.vllm_args(src)["hf_overrides"]["quantization_config"]["weight_block_size"] == [128, 128]
    cli("push", src, "--bind", store := f"file://{tmp_path}/run")
    cli("export", store, tmp_path / "out")
    assert as_bytes(dict(read_tensors(weight_files(tmp_path / "out")))) == as_bytes(tensors_of(tmp_path / "fp8"))


def test_quantize_and_fix_read_the_values_of_a_file_larger_than_memory(enlarge, tmp_path):
    """A NaN stops each before it would copy the hole."""
    export = Export("bf16")
    export.tensors[f"{MLP}.up_proj.weight"][3, 5] = torch.nan
    with pytest.raises(ckptsync.SyncError, match=rf"{MLP}.up_proj.weight has 1 .*\[3, 5\]"):
        quantize_checkpoint(enlarge(export.save(tmp_path / "bf16")), tmp_path / "dst")

    export = Export("fp8-block").store(f"{MLP}.gate_proj", "float").ignore(f"{MLP}.gate_proj")
    export.tensors[f"{MLP}.up_proj.weight"][3, 5] = torch.nan
    run = doctor(enlarge(export.save(tmp_path / "fp8")), "--fix", tmp_path / "dst")
    assert f"{MLP}.up_proj.weight holds values that are not finite" in run.text


@pytest.mark.long
def test_an_engine_starts_from_a_file_larger_than_memory(enlarge, zoo, tmp_path):
    setup = Setup("dense")
    folder = enlarge(shutil.copytree(zoo.bf16(setup, "A"), tmp_path / "model"))
    with running(**ckptsync.vllm_args(folder, **setup.args)) as llm:
        assert_same(observe(llm), zoo.cold(setup, "A"))
