"""Hub ids, through huggingface_hub and a loopback server that counts what it sends."""

import pytest

import ckptsync
from ckptsync.doctor import gguf_files
from ckptsync.engines.vllm.model_files import model_folder
from tests.support.exports import ATTENTION, Export, doctor, save_gguf
from tests.support.hub import hub


@pytest.fixture
def sent(tmp_path, monkeypatch):
    with hub(tmp_path, monkeypatch) as sent:
        yield sent


def test_a_hub_model_reads_as_its_folder_does_from_headers_and_scales_alone(sent, tmp_path):
    export = Export("modelopt-fp8")
    export.tensors[f"{ATTENTION}.k_proj.k_scale"].zero_()
    export.save(tmp_path, shards=3)
    remote, local = doctor("acme/tiny"), doctor(tmp_path)
    assert remote[:3] == local[:3]
    assert remote.codes == {"kv-scale-zero"}
    assert sum(sent) < sum(file.stat().st_size for file in tmp_path.iterdir()) / 100
    assert "hf download" in doctor("acme/tiny", "--fix", tmp_path / "dst").text


def test_of_a_gguf_file_on_the_hub_only_the_start_is_read(sent, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_files, "HEADER_BYTES", (100, 1000))
    save_gguf(tmp_path / "m.gguf", dict(attn_q="Q8_0", attn_k="F32"))
    assert doctor("acme/tiny/m.gguf").codes == {"fused-partly-quantized"}
    assert sum(sent) < 1100


def test_serving_fetches_the_files_that_the_index_lists_and_sees_an_adapter(sent, tmp_path, tmp_path_factory):
    index = Export("bf16").save(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-00002-of-00002", "outside"))
    (tmp_path / "model-00002-of-00002.safetensors").rename(tmp_path / "outside.safetensors")
    (tmp_path / "model-unlisted.safetensors").write_text("never fetched")
    cache = tmp_path_factory.mktemp("cache")
    ckptsync.vllm_args("acme/tiny", download_dir=str(cache))
    fetched = {file.name for file in cache.rglob("*.safetensors")}
    assert fetched == {"model-00001-of-00002.safetensors", "outside.safetensors"}
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ckptsync.SyncError, match="holds a peft adapter"):
        ckptsync.vllm_args("acme/tiny", download_dir=str(tmp_path_factory.mktemp("cache")))


def test_a_model_that_the_hub_lacks_is_unreadable(sent):
    run = doctor("acme/absent")
    assert run.status == 2
    assert "acme/absent is not a file or folder here, and the Hub does not give it" in run.text


@pytest.mark.parametrize("shards", [1, 2])
def test_only_weights_that_must_be_fetched_get_a_progress_bar(sent, tmp_path, tmp_path_factory, capsys, shards):
    Export("bf16").save(tmp_path, shards=shards)
    cache = str(tmp_path_factory.mktemp("cache"))
    model_folder("acme/tiny", None, cache, weights=True)
    assert "Fetching" in capsys.readouterr().err
    model_folder("acme/tiny", None, cache, weights=True)
    assert capsys.readouterr().err == ""
