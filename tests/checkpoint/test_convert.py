import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import ckptsync
from ckptsync.checkpoint import convert
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.checkpoint.files import read_tensors, weight_files
from ckptsync.cli.quantize import quantize
from ckptsync.formats import reference
from ckptsync.formats.scheme import Scheme
from tests.support.models import save_model, tensors_of
from tests.support.modules import as_bytes

UP = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("moe"), "moe")
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def src(original, tmp_path):
    return shutil.copytree(original, tmp_path / "src")


def everything(folder):
    return as_bytes(dict(read_tensors(weight_files(folder))))


@pytest.mark.parametrize("shard_bytes", [1 << 30, 200_000])
def test_projections_are_quantized_and_all_else_is_kept(src, tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(convert, "SHARD_BYTES", shard_bytes)
    scheme = Scheme((64, 128), "ue8m0")
    quantize_checkpoint(src, tmp_path / "dst", block=scheme.block, scale="ue8m0")
    expected = tensors_of(src)
    for name in [name for name in expected if name.endswith("_proj.weight")]:
        expected[name], expected[f"{name}_scale_inv"] = reference.quantize(expected[name], scheme)
    assert everything(tmp_path / "dst") == as_bytes(expected)
    assert (len(weight_files(tmp_path / "dst")) > 1) == (shard_bytes < 1 << 30)
    assert (tmp_path / "dst/tokenizer.json").exists()
    config = json.loads((tmp_path / "dst/config.json").read_text())["quantization_config"]
    assert (config["weight_block_size"], config["scale_fmt"]) == ([64, 128], "ue8m0")
    assert "model.layers.0.mlp.gate" in config["modules_to_not_convert"]


def test_the_default_block_fits_the_model_and_one_that_does_not_is_refused(tmp_path):
    src = save_model(tmp_path / "src", "transformers", hidden_size=576, num_attention_heads=9, num_key_value_heads=3)
    with pytest.raises(ckptsync.SyncError, match=r"No layer .* 128x128 .*_proj.weight.* that work: 64, 32"):
        quantize_checkpoint(src, tmp_path / "dst", block=(128, 128))
    assert quantize_checkpoint(src, tmp_path / "dst").block == (64, 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_that_has_been_through_windows_or_macos_gives_the_same(original, src, tmp_path, encoding):
    config = src / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    (src / "._model.safetensors").write_bytes(b"\0\5\x16\7")
    for folder, name in ((original, "clean"), (src, "travelled")):
        quantize_checkpoint(folder, tmp_path / name)
    assert everything(tmp_path / "clean") == everything(tmp_path / "travelled")
    assert (tmp_path / "clean/config.json").read_bytes() == (tmp_path / "travelled/config.json").read_bytes()


def test_an_fp16_model_whose_config_nests_its_dtype_is_not_rounded_to_bf16(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"dtype": "float16"}}')
    weight = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)).half()
    save_file({UP: weight}, tmp_path / "model.safetensors")
    quantize_checkpoint(tmp_path, tmp_path / "dst")
    values, scales = reference.quantize(weight, Scheme(rounding="float16"))
    assert everything(tmp_path / "dst") == as_bytes({UP: values, f"{UP}_scale_inv": scales})


def test_sigterm_ends_the_command_and_leaves_no_draft(src, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "save_file", lambda *args, **options: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the signal would have killed the process outright"))
    try:
        with pytest.raises(SystemExit, match="143"):
            quantize(src, tmp_path / "dst")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert list(tmp_path.iterdir()) == [src]


def replace_tensors(folder, **tensors):
    save_file(tensors_of(folder) | tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda src: replace_tensors(src, **{UP: torch.full((256, 256), torch.nan)}), f"{UP} has 65536 NaN"),
        (lambda src: replace_tensors(src, **{"model.layers.0.self_attn.k_scale": torch.zeros(())}), "is 0.0"),
        (lambda src: replace_tensors(src, **{"layers.0.mlp.experts.w": torch.ones(2, 2, 2)}), "fails on layers.0"),
        (lambda src: os.truncate(src / "model.safetensors", 100_000), "cut short"),
        (lambda src: (src / "model.safetensors").write_text("version https://git-lfs"), "Git LFS pointer"),
        (lambda src: (src / "model.safetensors").unlink(), "no .safetensors file"),
        (lambda src: shutil.copy(src / "model.safetensors", src / "old.safetensors"), "Remove the stale one"),
        (lambda src: (src / "config.json").write_text("{,"), "config.json as JSON"),
        (lambda src: (src / "config.json").write_text('{"quantization_config": {"a": 1}}'), "already quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_bad_checkpoint_is_refused_and_leaves_nothing_behind(src, tmp_path, damage, message):
    damage(src)
    with pytest.raises(ckptsync.SyncError, match=message):
        quantize_checkpoint(src, tmp_path / "dst")
    assert list(tmp_path.iterdir()) == [src]


@pytest.mark.parametrize(("pattern", "message"), [("q_proj", "matches no tensor"), ("*q_proj*", "both or neither")])
def test_a_keep_pattern_that_cannot_work_is_refused(src, tmp_path, pattern, message):
    with pytest.raises(ckptsync.SyncError, match=message):
        quantize_checkpoint(src, tmp_path / "dst", keep=[pattern])


def test_the_command_never_overwrites_and_says_so_in_one_plain_line(src, tmp_path):
    taken = src.rename(tmp_path / "[bold]\x1b[2J")
    before = everything(taken)
    result = subprocess.run(
        [sys.executable, "-m", "ckptsync", "quantize", taken, taken], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.strip().startswith(rf"ckptsync: error: {tmp_path}/[bold]\x1b[2J already exists")
    assert everything(taken) == before


PEAK_GROWTH = """
import re, sys, torch, ckptsync
from pathlib import Path
from ckptsync.checkpoint import convert
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
ckptsync.quantize(torch.ones(1024, 1024).bfloat16())
before = peak()
convert.SHARD_BYTES = 16 << 20
convert.quantize_checkpoint(Path(sys.argv[1]), Path(sys.argv[2]))
print(peak() - before)
"""


def test_memory_is_bounded_by_the_shard_and_not_by_the_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {f"layers.{i}.o_proj.weight": torch.ones(2048, 2048, dtype=torch.bfloat16) for i in range(64)}
    save_file(tensors, tmp_path / "model.safetensors")  # 512 MiB, and 256 MiB in FP8
    growth = subprocess.check_output([sys.executable, "-c", PEAK_GROWTH, tmp_path, tmp_path / "dst"])
    assert int(growth) < 128 << 20
