"""Models whose loader takes block scales only as compressed-tensors names them."""

import pytest
import torch
from typer.testing import CliRunner

import ckptsync
from ckptsync.checkpoint import compressed
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.cli import app
from ckptsync.formats.scheme import Scheme
from tests.models.families import make_model, save
from tests.models.unusual import FAMILIES
from tests.support.engines import ENGINE, running
from tests.support.formats import FORMATS
from tests.support.stored import assert_same_tensors, config_in, exported, tensors_in

MISTRAL_3 = FAMILIES["mistral3"]


def test_a_weight_gets_the_bytes_that_the_library_gives_it():
    weight = torch.randn(256, 384, generator=torch.Generator().manual_seed(0)).bfloat16()
    form = compressed.block_form("weight", Scheme())
    assert_same_tensors(
        compressed.quantize(form, weight, compressed.measure(form, weight)), FORMATS["ct-block"][1](weight)[0]
    )
    weight[200, 3] = torch.nan
    with pytest.raises(ckptsync.SyncError, match=r"weight has 1 NaN"):
        compressed.measure(form, weight)


@pytest.mark.long
def test_quantize_a_store_and_a_replica_agree_on_mistral_3(tmp_path):
    source, notes = save(MISTRAL_3, model := make_model(MISTRAL_3, 0), tmp_path / "bf16"), []
    quantize_checkpoint(source, fp8 := tmp_path / "fp8", say=notes.append)
    assert notes == [compressed.NOTE]
    assert CliRunner().invoke(app, ["doctor", str(fp8)]).exit_code == 0
    stated = config_in(fp8)["quantization_config"]
    with pytest.raises(ckptsync.SyncError, match="Leave --scale out"):
        quantize_checkpoint(source, tmp_path / "other", scale="ue8m0")

    with ckptsync.Publisher(alone := f"file://{tmp_path}/alone") as publisher:
        publisher.publish(model)
    assert_same_tensors(tensors_in(exported(alone, tmp_path / "a")), tensors_in(fp8))
    assert config_in(tmp_path / "a")["quantization_config"] == stated

    with (
        running(**ckptsync.vllm_args(source, **ENGINE | MISTRAL_3.args)) as llm,
        ckptsync.Publisher("tcp://127.0.0.1:0", store=(beside := f"file://{tmp_path}/beside")) as publisher,
        ckptsync.attach(llm, publisher.address),
    ):
        publisher.publish(model)
    assert config_in(exported(beside, tmp_path / "b"))["quantization_config"] == stated
