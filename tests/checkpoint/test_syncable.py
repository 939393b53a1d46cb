"""Which configs ckptsync says that it can sync."""

import json
import os
from pathlib import Path

import pytest

import ckptsync
from ckptsync.checkpoint.syncable import why_not_syncable
from tests.conftest import ROOT
from tests.support.formats import FORMATS

REAL = Path(os.environ.get("CKPTSYNC_TEST_CONFIGS", ROOT.parent / "shared/configs"))
REFUSED = {"laguna-xs.2-ct-fp8-block-kv": "rotation", "deepseek-v4-flash": "FP4 experts"}


@pytest.mark.skipif(not REAL.is_dir(), reason="the real configs are not here")
def test_of_the_real_configs_only_a_rotated_and_a_mixed_one_are_refused():
    reasons = {}
    for file in (file for file in REAL.glob("*.json") if "hf_quant" not in file.name):
        config, side = json.loads(file.read_text()), file.with_suffix(".hf_quant_config.json")
        extra = {"quantization_config": json.loads(side.read_text())} if side.exists() else {}
        reasons[file.stem] = why_not_syncable(config) or why_not_syncable(config | extra)
    assert {name for name, reason in reasons.items() if reason} == REFUSED.keys()
    assert all(cause in reasons[name] for name, cause in REFUSED.items())


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("autofp8", dict(quant_method="bitsandbytes"), "quant_method 'bitsandbytes'"),
        ("ct-block", dict(kv_cache_scheme=dict(strategy="attn_head")), "each attention head"),
        ("ct-block", dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparse format"),
        ("ct-block", dict(config_groups=dict(a=dict(weights=dict(num_bits=8, type="int")))), "'int' and 8 bits"),
        ("modelopt", dict(quantization=dict(quant_algo="MXFP8")), "'MXFP8'"),
        ("quark", dict(global_quant_config=dict(weight=dict(dtype="int8"))), "dtype 'int8'"),
        ("quark", dict(algo_config=[dict(name="rotation")]), "rotation"),
        ("gptq", dict(bits=3), "3 bits"),
    ],
)
def test_what_cannot_be_synced_is_named_before_an_engine_starts(tmp_path, form, change, cause):
    stated = FORMATS[form][0]()
    assert why_not_syncable({"quantization_config": stated}) is None
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": stated | change}}))
    with pytest.raises(ckptsync.SyncError, match=f"{cause}.* Serve the unquantized model"):
        ckptsync.vllm_args(tmp_path)


@pytest.mark.parametrize(
    ("args", "message"),
    [(dict(quantization="mxfp8"), "only fp8, "), (dict(quantization="fp8", block=(64, 64)), "no choice of blocks")],
)
def test_online_quantization_that_cannot_be_matched_is_refused(tmp_path, args, message):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ckptsync.SyncError, match=message):
        ckptsync.vllm_args(tmp_path, **args)
