"""Every command takes the same weights from a folder as transformers and vLLM would, or all name the same fault."""

import json
import math
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import ckptsync
from ckptsync.checkpoint.inquiry import ASK
from ckptsync.cli import app
from tests.support.exports import EXPERTS, Export, doctor
from tests.support.models import make_model
from tests.support.modules import as_bytes, holding

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
FIRST, SECOND, LAST = (f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3))
UP, DOWN = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "down"))
GOOD = Export("bf16").tensors
OTHER = {name: 2 * tensor for name, tensor in GOOD.items()}


def save(folder, tensors=GOOD, shards=3, **config):
    export = Export("bf16", **config)
    export.tensors = tensors
    return export.save(folder, shards)


def cli(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    return result.stderr


def blank(like):
    return holding({name: torch.zeros_like(tensor) for name, tensor in like.items()})


def published(path, like=GOOD, **options):
    module = blank(like)
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(module, publisher.address):
        try:
            publisher.publish(path, timeout=30, **options)
        except ckptsync.SyncError:
            assert not any(tensor.any() for tensor in module.state_dict().values())
            raise
    return as_bytes(module.state_dict())


def pushed(path, *flags, like=GOOD):
    module, address = blank(like), f"ipc://{path.parent}/s"
    with ckptsync.attach(module, address):
        cli("push", path, "--bind", address, "--timeout", 30, *flags)
    return as_bytes(module.state_dict())


def quantized(path):
    dst = path.with_name(f"{path.name}-fp8")
    try:
        cli("quantize", path, dst)
    except ckptsync.SyncError:
        assert not dst.exists()
        raise
    return as_bytes(load_file(dst / SINGLE))


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("f") / "m"  # short enough for a socket beside it


@pytest.fixture(scope="module")
def good_fp8(tmp_path_factory):
    return quantized(save(tmp_path_factory.mktemp("good") / "m"))


def zero_fill(file, start, stop=1.0):
    content = bytearray(file.read_bytes())
    start, stop = int(start * len(content)), int(stop * len(content))
    content[start:stop] = bytes(stop - start)
    file.write_bytes(content)


def zero_values(file):
    content = file.read_bytes()
    file.write_bytes(content[: 8 + int.from_bytes(content[:8], "little")].ljust(len(content), b"\0"))


def remove(folder, *names):
    for name in names:
        (folder / name).unlink()


def dangle(file):
    file.unlink()
    file.symlink_to("../../blobs/0123abcd")


def as_pointer(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")


def add_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"base_model.lora_A.weight": torch.ones(4, 256)}, folder / "adapter_model.safetensors")


def add_consolidated(folder, tensors):
    def renamed(name):
        name = name.removeprefix("model.").replace("self_attn.v_proj", "attention.wv")
        return name.replace("mlp.down_proj", "feed_forward.w2").replace("self_attn.", "a.").replace("mlp.", "f.")

    own = {renamed(name): tensor for name, tensor in tensors.items() if ".layers." in name and "norm" not in name}
    save_file(own, folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")


def add_shards_without_index(folder, count):
    for file in save(folder.with_name("other"), OTHER, count).glob("*.safetensors"):
        shutil.copy(file, folder)


def configure(folder, **keys):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))


def unsharded(folder):
    shutil.rmtree(folder)
    return save(folder, shards=1)


FAULTS = {
    "missing shard": (lambda f: remove(f, LAST), f"{LAST} is part of the checkpoint, but is not there"),
    "missing shard, no index": (lambda f: remove(f, LAST, INDEX), f"{LAST} is part of the checkpoint"),
    "cut short": (lambda f: os.truncate(f / SECOND, 100_000), f"{SECOND} is cut short"),
    "zeros at the end": (lambda f: zero_fill(f / SECOND, 0.25), f"{SECOND} is filled with zeros"),
    "zeros in the last rows": (lambda f: zero_fill(f / FIRST, 0.99), f"{FIRST} is filled with zeros"),
    "zeros after the header": (lambda f: zero_values(f / SECOND), f"{SECOND} is filled with zeros"),
    "nothing but zeros": (lambda f: zero_fill(f / SECOND, 0), "it starts with zeros"),
    "stale shards": (lambda f: save(f, OTHER, 1), f"transformers would load {SINGLE}, and vLLM would load the shards"),
    "stale index": (lambda f: remove(save(f, OTHER, 1), FIRST, SECOND, LAST), "Remove the index"),
    "stale shards, no index": (lambda f: remove(save(f, OTHER, 1), INDEX), "is in both"),
    "two counts": (lambda f: (remove(f, INDEX), add_shards_without_index(f, 2)), "shards of two different saves"),
    "browser's copy": (lambda f: save_file(OTHER, unsharded(f) / "model (1).safetensors"), "in both model (1)"),
    "stray file": (lambda f: save_file({"x": torch.ones(1)}, unsharded(f) / "x.safetensors"), "x.safetensors too"),
    "other consolidated": (lambda f: add_consolidated(f, OTHER), "vLLM would load consolidated.safetensors"),
    "pickle, no index": (lambda f: (f / INDEX).rename(f / "pytorch_model.bin"), "would load pytorch_model.bin"),
    "named by the config": (lambda f: configure(f, transformers_weights="x.safetensors"), "would load x.safetensors"),
    "pointer": (lambda f: as_pointer(f / FIRST), "git lfs pull"),
    "pointer for the index": (lambda f: as_pointer(f / INDEX), "git lfs pull"),
    "dangling shard": (lambda f: dangle(f / FIRST), f"{FIRST} is a link to ../../blobs/0123abcd"),
    "dangling file": (lambda f: dangle(unsharded(f) / SINGLE), f"{SINGLE} is a link to"),
    "dangling index": (lambda f: dangle(f / INDEX), f"{INDEX} is a link to"),
    "dangling config": (lambda f: dangle(f / "config.json"), "config.json is a link to"),
    "adapter": (add_adapter, "holds a peft adapter"),
}


@pytest.mark.parametrize(("damage", "cause"), FAULTS.values(), ids=FAULTS)
def test_every_command_names_the_same_fault(folder, damage, cause):
    damage(save(folder))
    for command in (published, pushed, lambda path: pushed(path, "--skip-checks"), quantized, ckptsync.vllm_args):
        with pytest.raises(ckptsync.SyncError) as refusal:
            command(folder)
        assert cause in str(refusal.value)
    run = doctor(folder)
    assert run.status != 0
    assert cause in " ".join(run.text.split())


def as_hub_snapshot(folder):
    (blobs := folder.with_name("blobs")).mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")


def add_original(folder):
    (folder / "original").mkdir()
    save_file(OTHER, folder / "original" / SINGLE)


def with_crlf(folder):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), newline="\r\n")


def nest_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"dtype": None, "text_config": config}))


HARMLESS = {
    "no index": lambda f: remove(f, INDEX),
    "AppleDouble": lambda f: (unsharded(f) / f"._{SINGLE}").write_bytes(b"\0\5\x16\7"),
    "optimizer": lambda f: save_file(OTHER, unsharded(f) / "optimizer.safetensors"),
    "original": lambda f: add_original(unsharded(f)),
    "pickle": lambda f: torch.save(OTHER, unsharded(f) / "pytorch_model.bin"),
    "unlisted copy": lambda f: save_file(OTHER, f / "model (1).safetensors"),
    "unlisted shards": lambda f: add_shards_without_index(f, 2),
    "equal consolidated": lambda f: add_consolidated(f, GOOD),
    "equal consolidated, no index": lambda f: add_consolidated(unsharded(f), GOOD),
    "named by the config": lambda f: configure(save(f, OTHER, 1), transformers_weights=INDEX),
    "links": as_hub_snapshot,
    "nulls": lambda f: configure(f, text_config=None, quantization_config=None, num_key_value_heads=None),
    "NaN": lambda f: configure(f, time_step_limit=[0.0, math.inf], unused=math.nan),
    "both dtypes": lambda f: configure(f, torch_dtype="float16"),  # dtype counts
    "text_config": nest_config,
    "CRLF": with_crlf,
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_every_command_takes_the_same_weights(folder, good_fp8, change, monkeypatch):
    if change is HARMLESS["nulls"]:
        monkeypatch.setenv(ASK, "0")  # vLLM would give that config more kv heads than the tensors have
    change(save(folder))
    assert published(folder) == as_bytes(GOOD)
    assert quantized(folder) == good_fp8
    assert doctor(folder.with_name("m-fp8")).findings == doctor(folder).findings == []
    args = ckptsync.vllm_args(folder)
    assert args["hf_overrides"]["quantization_config"]["weight_block_size"] == [128, 128]
    assert args.get("config_format") == ("hf" if (folder / "params.json").exists() else None)


@pytest.mark.parametrize("sizes", [("1MB", "1GB"), ("1GB", "1MB")], ids=["then whole", "then sharded"])
def test_what_save_pretrained_leaves_of_an_earlier_save_is_refused_until_it_is_removed(folder, sizes):
    for seed, size in enumerate(sizes):
        (model := make_model("dense", seed)).save_pretrained(folder, max_shard_size=size)
    with pytest.raises(ckptsync.SyncError, match="transformers would load"):
        published(folder)
    remove(folder, INDEX if sizes[1] == "1GB" else SINGLE)
    assert published(folder, model.state_dict()) == as_bytes(model.state_dict())


def test_a_later_save_that_no_loader_takes_is_pointed_out(folder, caplog):
    torch.save(OTHER, save(folder) / "pytorch_model.bin")
    for file in folder.glob("*.safetensors"):
        os.utime(file, (0, 0))
    assert published(folder) == as_bytes(GOOD)
    assert "pytorch_model.bin is newer" in caplog.text
    assert doctor(folder).codes == {"copy-newer?"}


def test_a_layer_that_no_file_has_is_refused_unless_the_update_is_partial(folder):
    first = {name: tensor for name, tensor in GOOD.items() if ".layers.1." not in name}
    save(folder, first)
    for command in (quantized, ckptsync.vllm_args, published):
        with pytest.raises(ckptsync.SyncError, match=r"layers\.1"):
            command(folder)
    assert doctor(folder).codes == {"tensor-missing"}
    assert published(folder, partial=True).items() >= as_bytes(first).items()
    assert ckptsync.vllm_args(folder, hf_overrides={"num_hidden_layers": 1})["hf_overrides"]["num_hidden_layers"] == 1


def test_shards_that_count_from_zero_are_whole_only_without_a_gap(folder):
    remove(save(folder), INDEX)
    (folder / LAST).rename(folder / "model-00000-of-00003.safetensors")
    assert published(folder) == as_bytes(GOOD)
    remove(folder, SECOND)
    with pytest.raises(ckptsync.SyncError, match=SECOND):
        published(folder, partial=True)


@pytest.mark.parametrize("start", [0.03, 0.31, 0.52, 0.77])
def test_zeros_in_the_middle_of_a_shard_are_found_while_it_is_read(folder, start):
    zero_fill(save(folder, shards=1) / SINGLE, start, start + 0.004)
    for command in (published, quantized):
        with pytest.raises(ckptsync.SyncError, match="is filled with zeros"):
            command(folder)
    assert doctor(folder, "--deep").codes == {"shard-zeroed"}


@pytest.mark.long
def test_an_engine_does_not_start_from_a_shard_with_zeros_in_the_middle(zoo, folder):
    from tests.support.engines import Setup, start_up_error

    zero_fill(shutil.copytree(zoo.bf16(Setup("dense"), "A"), folder) / SINGLE, 0.52, 0.524)
    assert "is filled with zeros" in start_up_error(**ckptsync.vllm_args(folder))


def test_zeros_that_models_have_are_not_taken_for_damage(folder):
    tensors = Export("bf16", EXPERTS).tensors | {UP: GOOD[UP].clone(), DOWN: GOOD[DOWN].clone()}
    tensors |= {"z.bias": torch.ones(4096), "z.q_proj.lora_B.weight": torch.ones(256, 8)}
    tensors |= {"z.value_head.weight": torch.ones(1, 256)}
    for name, tensor in tensors.items():
        if any(part in name for part in ("z.", "norm", "0.self_attn.o_proj", "experts.1.")):
            tensor.zero_()
    tensors["lm_head.weight"][400:] = tensors["model.embed_tokens.weight"][400:] = 0  # a padded vocabulary
    tensors["model.embed_tokens.weight"][7] = 0
    tensors[UP][384:] = tensors[UP][:, 240:] = tensors[DOWN][:, 384:] = tensors[DOWN][240:] = 0  # padded both ways
    blocks, sparse = (tensors[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qo")
    blocks[64:128, 128:] = blocks[128:160] = blocks[160:192, :128] = 0
    sparse[sparse.abs() < 0.08] = sparse[::3] = 0
    save(folder, tensors, architectures=None)  # none has all of these tensors
    assert published(folder, tensors) == as_bytes(tensors)
    assert doctor(folder, "--deep").codes == {"weight-zero?"}
    assert quantized(folder).keys() > tensors.keys()


def test_zeros_that_look_like_damage_can_be_declared_meant(folder, monkeypatch):
    tensors = GOOD | {UP: torch.zeros_like(GOOD[UP])}
    with pytest.raises(ckptsync.SyncError, match=f"{UP}.* set CKPTSYNC_ALLOW_ZEROS=1"):
        published(save(folder, tensors))
    monkeypatch.setenv("CKPTSYNC_ALLOW_ZEROS", "1")
    assert published(folder) == as_bytes(tensors)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(("encoding", "cause"), [("utf-8-sig", "a byte-order mark"), ("utf-16", "UTF-16")])
def test_json_that_transformers_cannot_read_is_not_served_but_can_be_sent(folder, good_fp8, name, encoding, cause):
    file = save(folder) / name
    file.write_text(file.read_text(), encoding=encoding)
    run = doctor(folder)
    assert (run.status, run.codes) == (1, {"json-encoding"})
    with pytest.raises(ckptsync.SyncError, match=f"{name} .*{cause}.* Save it as UTF-8"):
        ckptsync.vllm_args(folder)
    assert pushed(folder) == as_bytes(GOOD)
    assert quantized(folder) == good_fp8


def test_a_dummy_start_does_without_weights_that_were_never_fetched_but_not_with_two_sets(folder):
    with pytest.raises(ckptsync.SyncError, match="transformers would load"):
        ckptsync.vllm_args(save(save(folder), OTHER, 1), load_format="dummy")
    as_pointer(unsharded(folder) / SINGLE)
    assert "quantization_config" in ckptsync.vllm_args(folder, load_format="dummy")["hf_overrides"]


def test_quantize_does_not_drop_a_tokenizer_whose_link_leads_nowhere(folder):
    (save(folder) / "tokenizer.json").symlink_to("../../blobs/0123abcd")
    with pytest.raises(ckptsync.SyncError, match=r"tokenizer\.json is a link"):
        quantized(folder)


def test_push_leaves_out_what_it_is_told_to_and_does_not_check_it(folder):
    head = {"v_head.weight": torch.ones(8, 8).to(torch.float8_e4m3fn), "v_head.weight_scale": torch.tensor(-1.0)}
    save(folder, GOOD | head | {"critic.bias": torch.ones(1)})
    with pytest.raises(ckptsync.SyncError, match="has the errors above"):
        pushed(folder)
    assert pushed(folder, "--ignore", "v_head.*", "--ignore", "critic.*") == as_bytes(GOOD)
