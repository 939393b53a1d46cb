"""`--fix`: what it repairs, what it refuses, and what it leaves behind."""

import errno
import json

import pytest
import torch
from safetensors.torch import load_file

from ckptsync.checkpoint.files import read_json
from ckptsync.doctor import fix
from tests.support.exports import ATTENTION, DIALECTS, EXPERTS, MLP, Export, contents, doctor


def repaired(export, tmp_path, shards=2):
    """The run that fixes it, and the tensors of the copy, which has no findings."""
    src, dst = export.save(tmp_path / "src", shards), tmp_path / "new/dst"
    for name in ("tokenizer.json", "voices.pt", "pytorch_model.bin"):
        (src / name).write_text("{}")
    before = contents(src)
    assert doctor(src).status == 1
    run = doctor(src, "--fix", dst)
    assert (run.status, run.findings) == (0, []), run.text
    assert contents(src) == before
    assert doctor(dst, "--deep").findings == []
    assert [path.name for path in dst.parent.iterdir()] == ["dst"]
    assert [(dst / name).exists() for name in ("tokenizer.json", "voices.pt", "pytorch_model.bin")] == [1, 1, 0]
    assert len({path.stat().st_mode for path in dst.iterdir()}) == 1
    tensors = {name: each for file in dst.glob("*.safetensors") for name, each in load_file(file).items()}
    assert json.loads((dst / "model.safetensors.index.json").read_text())["weight_map"].keys() == tensors.keys()
    return run, tensors


def changed(export, tensors):
    def raw(tensor):
        return tensor.reshape(-1).view(torch.uint8)

    same = {name for name in export.tensors.keys() & tensors if raw(tensors[name]).equal(raw(export.tensors[name]))}
    return (export.tensors.keys() | tensors) - same


def refused(src, dst, status=1):
    before = contents(src.parent)
    run = doctor(src, "--fix", dst)
    assert run.status == status, run.text
    assert contents(src.parent) == before
    assert not list(src.parent.rglob("*.partial"))
    return run.text


def uncalibrated(dialect="ct-block-kv"):
    export = Export(dialect)
    export.tensors[f"{ATTENTION}.{DIALECTS[dialect][3].format(x='k')}"].zero_()
    return export


@pytest.mark.parametrize("dialect", ["ct-block-kv", "modelopt-fp8", "modelopt-nvfp4", "quark-fp8"])
def test_an_uncalibrated_kv_scheme_is_dropped(dialect, tmp_path):
    export = uncalibrated(dialect)
    run, tensors = repaired(export, tmp_path)
    assert run.scheme == doctor(tmp_path / "src").scheme | {"kv_cache": None}
    assert len(changed(export, tensors)) == len(export.tensors) - len(tensors) == 4
    assert "half as many tokens" in run.text


@pytest.mark.parametrize("dialect", ["autofp8", "ct-static", "modelopt-fp8", "quark-fp8"])
def test_broken_static_activations_become_dynamic(dialect, tmp_path):
    export = Export(dialect)
    export.tensors[f"{MLP}.down_proj.input_scale"].fill_(float("nan"))
    run, tensors = repaired(export, tmp_path)
    assert (run.scheme["weights"], run.scheme["granularity"], run.scheme["activations"]) == ("fp8", "tensor", "dynamic")
    assert changed(export, tensors) == {name for name in export.tensors if name.endswith("input_scale")}
    assert "measures its input" in run.text


@pytest.mark.parametrize(
    "dialect", ["fp8-block", "autofp8", "ct-block-kv", "ct-channel", "ct-int4", "modelopt-fp8", "quark-fp8"]
)
def test_a_partly_quantized_fused_layer_is_dequantized(dialect, tmp_path):
    export = Export(dialect).store(f"{MLP}.up_proj", "float").ignore(f"{MLP}.up_proj")
    run, tensors = repaired(export, tmp_path)
    assert {name.rpartition(".")[0] for name in changed(export, tensors)} == {f"{MLP}.gate_proj"}
    assert [name for name in tensors if name.startswith(f"{MLP}.gate_proj")] == [f"{MLP}.gate_proj.weight"]
    weight, original = tensors[f"{MLP}.gate_proj.weight"], export.originals[f"{MLP}.gate_proj"]
    assert weight.dtype == torch.bfloat16
    assert (weight - original).norm() / original.norm() < (0.13 if dialect == "ct-int4" else 0.028)
    assert "MB more" in run.text


def test_one_unquantized_expert_takes_its_layer_along(tmp_path):
    export = Export("fp8-block", EXPERTS).store(f"{MLP}.experts.1.down_proj", "float")
    _, tensors = repaired(export, tmp_path)
    assert {each.dtype for name, each in tensors.items() if name.startswith(MLP)} == {torch.bfloat16}


def test_several_faults_are_repaired_together(tmp_path):
    export = uncalibrated("modelopt-fp8").store(f"{ATTENTION}.q_proj", "float")
    del export.tensors[f"{MLP}.down_proj.input_scale"]
    run, _ = repaired(export, tmp_path)
    assert run.text.count("repair: ") == 3


def orphaned():
    export = Export("quark-mxfp4")
    export.settings["export"]["kv_cache_group"] = ["*kv_b_proj"]
    return export


def test_an_orphan_group_is_removed(tmp_path):
    export = orphaned()
    _, tensors = repaired(export, tmp_path)
    assert changed(export, tensors) == set()
    assert doctor(tmp_path / "src/config.json", "--fix", tmp_path / "lone.json").status == 0
    healthy = read_json(Export("quark-mxfp4").save(tmp_path / "twin") / "config.json")
    assert read_json(tmp_path / "lone.json") == read_json(tmp_path / "new/dst/config.json") == healthy


def test_an_orphan_group_with_another_formats_tensors_is_named_and_refused(tmp_path):
    src = (
        orphaned().rename("_proj.weight", "_proj.weight_packed").rename("packed_scale", "scale").save(tmp_path / "src")
    )
    orphan, misnamed = doctor(src).findings
    assert (orphan["code"], misnamed["code"]) == ("kv-group-orphan", "tensor-name")
    assert "*kv_b_proj" in orphan["message"]
    assert "down_proj.weight_packed" in misnamed["where"]
    assert "tensor-name cannot be repaired" in refused(src, tmp_path / "dst")


def test_it_refuses_where_data_is_lost(tmp_path):
    export = uncalibrated()
    export.tensors[f"{MLP}.down_proj.weight_scale"][0, 0] = float("nan")
    assert "the data is lost" in refused(export.save(tmp_path / "a"), tmp_path / "dst")

    export = Export("modelopt-nvfp4")  # which has no dynamic form
    export.tensors[f"{MLP}.down_proj.input_scale"].zero_()
    assert "input-scale-zero cannot be repaired" in refused(export.save(tmp_path / "b"), tmp_path / "dst")

    export = Export("fp8-block").store(f"{MLP}.up_proj", "float")
    export.tensors[f"{MLP}.gate_proj.weight"][0, 0] = float("nan")  # met only while writing
    assert "not finite" in refused(export.save(tmp_path / "c"), tmp_path / "dst")
    assert not (tmp_path / "dst").exists()


def test_it_refuses_a_lost_weight_among_input_scales_that_it_could_repair(tmp_path):
    export = Export("autofp8")
    export.tensors[f"{MLP}.down_proj.input_scale"].zero_()
    del export.tensors[f"{ATTENTION}.o_proj.weight"]
    assert "tensor-missing cannot be repaired" in refused(export.save(tmp_path / "src"), tmp_path / "dst")


def test_it_refuses_a_destination_that_is_in_the_input_or_has_content(tmp_path):
    src = uncalibrated().save(tmp_path / "src")
    (tmp_path / "link").symlink_to(src)
    for dst in (src, src / "fixed", tmp_path / "link/fixed", tmp_path / "other/../src"):
        assert "never touched" in refused(src, dst, status=2)
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes").write_text("mine")
    for dst in (tmp_path / "full", tmp_path / "full/notes"):
        assert "already exists" in refused(src, dst, status=2)
    (tmp_path / "empty").mkdir()
    assert doctor(src, "--fix", tmp_path / "empty").status == 0
    assert doctor(tmp_path / "empty").findings == []


def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def save_half(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(fix, "save_file", save_half)
    assert "No space left" in refused(uncalibrated().save(tmp_path / "src"), tmp_path / "dst", status=2)
    assert not (tmp_path / "dst").exists()


def test_a_healthy_checkpoint_is_not_copied(tmp_path):
    assert "nothing to repair" in refused(Export("autofp8").save(tmp_path / "src"), tmp_path / "dst", status=0)
