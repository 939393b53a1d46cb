"""GGUF files."""

import gguf
import numpy as np
import pytest

from tests.support.exports import contents, doctor, save_gguf

HEALTHY = dict(attn_q="Q4_0", attn_k="Q4_0", attn_v="Q8_0", attn_output="F16", ffn_gate="Q4_0", ffn_up="Q4_0")


def tensors_of(*files):
    return {each.name: each for file in files for each in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize(
    "types",
    [HEALTHY, dict(attn_q="Q4_0", attn_k="Q4_0"), dict(attn_q="F16", attn_k="BF16", attn_v="F32", ffn_up="Q8_0")],
    ids=["two quantized types", "an absent part", "floats"],
)
def test_a_file_that_vllm_can_fuse_has_no_findings(types, tmp_path):
    run = doctor(save_gguf(tmp_path / "m.gguf", types), "--deep")
    assert (run.status, run.findings) == (0, [])
    assert "cannot sync" in run.text


@pytest.mark.parametrize(
    ("change", "widened"),
    [
        (dict(attn_k="F16"), dict(attn_q="F16", attn_v="F16")),
        (dict(ffn_up="BF16"), dict(ffn_gate="BF16")),
        (dict(ssm_beta="F32", ssm_f_a="F32"), dict(attn_q="F32", attn_k="F32", attn_v="F32")),
        (dict(ffn_gate_exps="Q4_0", ffn_up_exps="Q8_0"), dict(ffn_gate_exps="F16", ffn_up_exps="F16")),
    ],
)
def test_a_fused_layer_of_mixed_precision_is_named_and_repaired(change, widened, tmp_path):
    src, dst = save_gguf(tmp_path / "m.gguf", HEALTHY | change), tmp_path / "fixed.gguf"
    before = src.read_bytes()
    run = doctor(src)
    assert (run.status, run.codes, run.scheme["weights"]) == (1, {"fused-partly-quantized"}, "mixed")
    assert all(f"blk.0.{name}.weight is {kind}" in run.findings[0]["message"] for name, kind in change.items())

    run = doctor(src, "--fix", dst)
    assert (run.status, run.findings, src.read_bytes()) == (0, [], before)
    old, new = tensors_of(src), tensors_of(dst)
    assert [each.tensor_type.name for each in new.values()] == list((HEALTHY | change | widened).values())
    for name, each in old.items():
        expected = gguf.dequantize(each.data, each.tensor_type)
        tolerance = 2**-8 if name.split(".")[2] in widened else 0
        np.testing.assert_allclose(gguf.dequantize(new[name].data, new[name].tensor_type), expected, rtol=tolerance)
    metadata = next(iter(old.values())).field.offset
    assert dst.read_bytes()[:metadata] == before[:metadata]


def test_a_split_model_is_checked_and_repaired_as_one(tmp_path):
    (src := tmp_path / "src").mkdir()
    save_gguf(src / "m.gguf", HEALTHY | dict(attn_v="F16"), split_max_tensors=2)
    first, _, last = sorted(src.iterdir())
    assert doctor(first).codes == doctor(src).codes == {"fused-partly-quantized"}
    assert doctor(first, "--fix", tmp_path / "dst").status == 0
    assert tensors_of(*(tmp_path / "dst").iterdir())["blk.0.attn_q.weight"].tensor_type.name == "F16"
    last.unlink()
    assert "shard-missing" in doctor(first).codes


@pytest.mark.parametrize("kept", [30, 200, -100])
def test_a_truncated_file_is_an_error_that_fix_refuses(kept, tmp_path):
    src = save_gguf(tmp_path / "m.gguf", HEALTHY)
    src.write_bytes(src.read_bytes()[:kept])
    run = doctor(src, "--fix", tmp_path / "fixed.gguf")
    assert (run.status, run.codes, list(contents(tmp_path))) == (1, {"shard-truncated"}, [src])


def test_deep_finds_a_scale_that_is_not_finite(tmp_path):
    src = save_gguf(tmp_path / "m.gguf", HEALTHY)
    with open(src, "r+b") as file:
        file.seek(tensors_of(src)["blk.0.attn_v.weight"].data_offset)
        file.write(np.float16("nan").tobytes())
    assert doctor(src).status == 0
    assert [each["where"] for each in doctor(src, "--deep").findings] == ["blk.0.attn_v.weight"]
