"""An engine that follows a store equals one cold-started from that version's FP8 checkpoint."""

import contextlib
import functools
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import ckptsync
from benchmarks.ports import free_port
from benchmarks.ranks import Ranks
from ckptsync.checkpoint.convert import quantize_checkpoint
from ckptsync.store import documents, writer
from ckptsync.store.chain import Chain
from ckptsync.transport import Endpoint
from tests.support import served_oracle, sharded
from tests.support.engines import PROMPT, Server, Setup, assert_same, observe, running, served_logprobs
from tests.support.formats import write_checkpoint
from tests.support.models import make_model
from tests.support.modules import wait_until
from tests.support.served_oracle import observe_server
from tests.support.stored import assert_same_tensors, config_in, exported, tensors_in

pytestmark = pytest.mark.more

long = pytest.mark.long
WIDE = [Setup("wide"), Setup("wide", 2)]
STEPS = 4


def cold_start(folder, setup, **args):
    with running(model=str(folder), **setup.args | args) as llm:  # no setting of ckptsync's
        return observe(llm)


def has_anchor(address, number):
    return number in Chain(Endpoint.parse(address)).anchors()


def scramble(llm, source):
    """So that it needs all of the next version."""
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address):
        publisher.publish(source, "scrambled")


def joining_late(llm, address, version, **options):
    with ckptsync.attach(llm, address, **options) as replica:
        wait_until(lambda: replica.version == version)
        assert llm.get_weight_version() == str(version)
        return observe(llm)


# On the trainer's ranks


def set_up_rank(variables):
    os.environ.update(variables)
    writer.LONGEST_CHAIN = 2  # versions 0 and 2 get anchors
    sharded.wrap("wide", 0, "fsdp")


def publish_step(version, replicas):
    return sharded.here.publisher.publish(sharded.here.model, version, min_replicas=replicas, timeout=120)


@pytest.fixture(scope="module")
def run(zoo, tmp_path_factory):
    """Two FSDP2 ranks, an engine of each size, and the checkpoint of each step, which is the same in every run."""
    folder = tmp_path_factory.mktemp("run")
    with Ranks(2) as ranks, zoo.start(WIDE[0], "bf16") as one, zoo.start(WIDE[1], "dummy") as two:
        ranks.run(sharded.wrap, "wide", 0, "fsdp")
        for step in range(STEPS):
            trained = shutil.copytree(zoo.bf16(WIDE[0], "A"), folder / f"bf16-{step}")
            save_file(ranks.run(sharded.gathered)[0], trained / "model.safetensors")
            quantize_checkpoint(trained, folder / str(step))
            ranks.run(sharded.train_step)
        cold = functools.cache(lambda step, setup: cold_start(folder / str(step), setup))
        yield SimpleNamespace(ranks=ranks, engines=dict(zip(WIDE, (one, two), strict=True)), folder=folder, cold=cold)


@pytest.mark.timeout(900)
def test_engines_of_two_sizes_follow_the_chain_of_two_fsdp_ranks_and_equal_a_cold_start(zoo, run, store, tmp_path):
    ranks, engines, last = run.ranks, run.engines, STEPS - 1
    credentials = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    addresses = {setup: llm.collective_rpc("addresses") for setup, llm in engines.items()}
    ranks.run(set_up_rank, credentials)
    ranks.run(sharded.open_publisher, store)
    with contextlib.ExitStack() as stack:
        stack.callback(ranks.run, sharded.close_publisher)
        for llm in engines.values():
            llm.collective_rpc("set_environment", args=(credentials,))
            stack.enter_context(ckptsync.attach(llm, store))
        ranks.run(publish_step, 0, 2)
        first = {setup: observe(llm) for setup, llm in engines.items()}
        wait_until(lambda: has_anchor(store, 0))
        for step in range(1, STEPS):
            ranks.run(sharded.train_step)
            report = ranks.run(publish_step, step, 2)[0]
            assert (report.encoding, report.commit, report.commit_reason) == ("delta", "patch", None)
        for setup, llm in engines.items():
            assert_same(observe(llm), run.cold(last, setup))
            assert first[setup].logprobs != run.cold(last, setup).logprobs

    # The trainer has gone. Each engine reads an anchor and a delta, and then goes back to the first anchor.
    assert Chain(Endpoint.parse(store)).anchors() == [0, 2]
    for setup, llm in engines.items():
        scramble(llm, zoo.bf16(WIDE[0], "B"))
        assert_same(joining_late(llm, store, last), run.cold(last, setup))
        scramble(llm, zoo.bf16(WIDE[0], "B"))
        assert_same(joining_late(llm, store, 0, pin=0), first[setup])
        assert llm.collective_rpc("addresses") == addresses[setup]
    for step in range(STEPS):
        found = exported(store, tmp_path / f"export-{step}", step)
        assert_same_tensors(tensors_in(found), tensors_in(run.folder / str(step)))

    if store.startswith("file://"):
        anchor = Chain(Endpoint.parse(store)).bucket.folder / documents.anchor_folder(0)
        assert_same_tensors(tensors_in(anchor), tensors_in(run.folder / "0"))
        for setup in WIDE:
            assert_same(first[setup], cold_start(anchor, setup))


def test_the_wide_model_has_tiles_of_every_kind(tmp_path):
    """Or the test above would not read them."""
    with ckptsync.Publisher(store := f"file://{tmp_path}/run") as publisher:
        publisher.publish(make_model("wide"))
    record = (chain := Chain(Endpoint.parse(store))).newest()
    [share] = record.manifest.shares
    tiles = [(name.split(".")[-2], box) for name, boxes in chain.cut(share.cut) for box in boxes]
    entries, _ = chain.index(documents.index_path(documents.share_path(record.manifest.stamp, 0, False)), share.index)
    kinds = {(*tiles[tile], kind) for tile, kind in zip(entries["tile"], entries["kind"], strict=True)}
    assert {kind for name, box, kind in kinds if name == "down_proj" and box[1] == (0, 512)} == {documents.LASTING}
    assert any(name == "down_proj" and box[1][0] >= 512 and kind == documents.WHOLE for name, box, kind in kinds)
    assert ("up_proj", ((2048, 2560), (0, 256)), documents.WHOLE) in kinds
    assert ("o_proj", ((0, 256), (0, 256)), documents.WHOLE) in kinds  # which two workers share


@pytest.fixture
def address(tmp_path):
    return f"file://{tmp_path}/run"


def loaded(zoo, setup, version):
    """As a trainer holds it, with FP32 masters."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(zoo.bf16(setup, version), dtype=torch.float32)


@long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("setup", "start"),
    [
        (Setup("moe", 2), "bf16"),
        (Setup("moe", 2, ep=True), "dummy"),
        (Setup("narrow", 2), "fp8"),
        (Setup("tied", pp=2), "dummy"),
        (Setup("transformers"), "bf16"),
    ],
    ids=str,
)
def test_other_models_and_layouts_follow_a_store_and_stock_vllm_loads_its_anchor(zoo, address, tmp_path, setup, start):
    with zoo.start(setup, start) as llm:
        with ckptsync.Publisher(address) as publisher, ckptsync.attach(llm, address):
            for version in ("A+", "B", "A", "A+"):
                report = publisher.publish(loaded(zoo, setup, version), min_replicas=1)
            assert (report.encoding, report.commit_reason) == ("delta", None)
            live = observe(llm)
        assert_same(live, cold_start(tmp_path / "run" / documents.anchor_folder(0), setup))
        scramble(llm, zoo.bf16(setup, "B"))
        assert_same(joining_late(llm, address, 4), live)
    assert_same_tensors(tensors_in(exported(address, tmp_path / "out")), tensors_in(zoo.fp8(setup, "A+")))


@long
def test_a_store_rounds_nothing_of_an_mla_model_more_than_a_socket_does(zoo, address, tmp_path):
    setup, model = Setup("mla", 2), make_model("mla", 1, torch.float32)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    assert not bias.equal(bias.bfloat16().float())
    with zoo.start(setup, "dummy") as llm:
        scramble(llm, model)
        by_socket = observe(llm)
        scramble(llm, zoo.bf16(setup, "A"))
        with ckptsync.Publisher(address) as publisher, ckptsync.attach(llm, address):
            publisher.publish(model, min_replicas=1)
            assert_same(observe(llm), by_socket)
    assert_same(by_socket, cold_start(tmp_path / "run" / documents.anchor_folder(0), setup))


@long
@pytest.mark.parametrize("setup", [Setup("moe", relayout=True), Setup("dense", dtype="float16")], ids=str)
def test_an_engine_that_wants_another_recipe_equals_a_cold_start_from_the_stored_version(zoo, address, tmp_path, setup):
    """Its kernels requantize to UE8M0, or it runs in FP16. The store has float scales and BF16."""
    plain, args = Setup(setup.kind), dict(dtype=setup.dtype)
    with zoo.start(setup, "bf16", **args) as llm:
        with ckptsync.Publisher(address) as publisher, ckptsync.attach(llm, address):
            for version in ("B", "A", "A+"):
                report = publisher.publish(zoo.bf16(plain, version), min_replicas=1)
            live = observe(llm)
        assert (report.encoding, report.commit_reason) == ("delta", None)
        assert_same(live, cold_start(exported(address, tmp_path / "out"), setup, **args))

        with ckptsync.Publisher(address, like=zoo.fp8(setup, "B")) as publisher, ckptsync.attach(llm, address):
            publisher.publish(zoo.bf16(setup, "A"), min_replicas=1)
            assert_same(observe(llm), zoo.cold(setup, "A"))


@long
def test_calibrated_kv_scales_are_stored_and_reach_an_engine_that_sleeps(zoo, address, tmp_path):
    setup, model = Setup("dense", 2, fp8_kv=True), make_model("dense", 1)
    ckptsync.calibrate_kv(model)
    model(torch.tensor([PROMPT]))
    with zoo.start(setup, "bf16", enable_sleep_mode=True) as llm:
        with ckptsync.Publisher(address) as publisher, ckptsync.attach(llm, address):
            llm.sleep(level=2)
            assert publisher.publish(model, min_replicas=1).commit_reason == "the engine was asleep"
            assert llm.llm_engine.is_sleeping()
            llm.wake_up()
            live = observe(llm)
        scramble(llm, zoo.bf16(setup, "B"))  # which has other scales
        with ckptsync.Publisher(address) as publisher:  # a resumed trainer, before its first forward pass
            publisher.publish(make_model("dense", 1))
        assert_same(joining_late(llm, address, 2), live)
    anchor = tmp_path / "run" / documents.anchor_folder(0)
    assert len([name for name in tensors_in(anchor) if name.endswith("_scale")]) == 6
    assert_same(live, cold_start(anchor, setup))


@long
@pytest.mark.parametrize(
    ("form", "setup"), [("ct-tensor", Setup("moe", 2, fp8_kv=True)), ("modelopt", Setup("moe", fp8_kv=True))], ids=str
)
def test_another_tools_format_is_stored_with_its_scales(zoo, address, tmp_path, form, setup):
    plain = Setup(setup.kind)
    write_checkpoint(zoo.bf16(plain, "A"), tmp_path / "served", form)
    write_checkpoint(zoo.bf16(plain, "B"), tmp_path / "like", form, factor=2)
    with (
        running(**ckptsync.vllm_args(tmp_path / "served", **setup.args)) as llm,
        ckptsync.Publisher(address, like=tmp_path / "like") as publisher,
        ckptsync.attach(llm, address),
    ):
        publisher.publish(loaded(zoo, plain, "B"), min_replicas=1)
        live = observe(llm)
    assert_same(live, cold_start(tmp_path / "like", setup))
    assert_same(live, cold_start(tmp_path / "run" / documents.anchor_folder(0), setup))


@long
def test_blocks_that_two_ranks_would_cut_are_refused_and_each_cure_works(zoo, address, tmp_path):
    setup = Setup("transformers", 2)
    source = zoo.bf16(setup, "B")
    with zoo.start(setup, "bf16") as llm:
        with ckptsync.Publisher(address) as publisher, ckptsync.attach(llm, address):
            with pytest.raises(ckptsync.SyncError, match=r"128x128 blocks in the store.*quantize --block 64x64"):
                publisher.publish(source, min_replicas=1)
        quantize_checkpoint(source, tmp_path / "like", block=(64, 64))
        with ckptsync.Publisher(address, like=tmp_path / "like") as publisher, ckptsync.attach(llm, address):
            publisher.publish(source, min_replicas=1)
            assert_same(observe(llm), cold_start(tmp_path / "like", setup))
    with zoo.start(Setup("transformers"), "bf16", block=(64, 64)) as llm:
        assert_same(joining_late(llm, address, 2), cold_start(tmp_path / "like", Setup("transformers")))


@long
def test_beside_sockets_the_store_has_the_replicas_format(zoo, address, tmp_path):
    setup = Setup("moe", 2, relayout=True)
    with zoo.start(setup, "dummy") as llm:
        with (
            ckptsync.Publisher("tcp://127.0.0.1:0", store=address) as publisher,
            ckptsync.attach(llm, publisher.address, store=address),
        ):
            for version in ("A", "A+"):
                publisher.publish(model := loaded(zoo, setup, version))
            live, from_publisher = observe(llm), exported(publisher.address, tmp_path / "live")
        scramble(llm, zoo.bf16(setup, "B"))
        assert_same(joining_late(llm, address, 2), live)
    for folder in (from_publisher, exported(address, tmp_path / "stored")):
        assert_same_tensors(tensors_in(folder), tensors_in(zoo.fp8(setup, "A+")))
        assert config_in(folder)["quantization_config"] == config_in(zoo.fp8(setup, "A+"))["quantization_config"]
        assert config_in(folder)["architectures"] == [type(model).__name__]
    assert_same(live, cold_start(from_publisher, setup))


@long
@pytest.mark.timeout(1200)
def test_a_server_follows_a_store_restarts_from_it_with_the_trainer_down_and_takes_a_pin(zoo, address, tmp_path):
    setup, dialled = Setup("dense"), f"tcp://127.0.0.1:{free_port()}"

    def serving(address, *flags):
        return Server.ckptsync(zoo.bf16(setup, "B"), address, tmp_path / "log", *flags, *served_oracle.FLAGS)

    def assert_comes_to_serve(server, label, version):
        server.wait_until_up()
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert server.status()["version"] == label
        assert_same(observe_server(server.http), zoo.cold(setup, version))
        assert server.http.post("/v1/ckptsync/verify").json() == {"version": label, "problem": None}

    with serving(address) as server:
        status = server.wait_until_up()
        assert (status["version"], status["newest"], status["connected"]) == (None, None, False)
        assert address in status["refusal"]
        assert server.http.get("/health").status_code == server.complete().status_code == 503
        with ckptsync.Publisher(address) as publisher:
            server.wait_for(publisher)
            for version in ("A", "A+"):
                publisher.publish(zoo.bf16(setup, version), min_replicas=1)
                assert served_logprobs(server.complete()) == zoo.cold(setup, version).logprobs
    with serving(dialled, "--store", address, "--load-format", "dummy") as server:
        assert_comes_to_serve(server, 2, "A+")
        with ckptsync.Publisher(dialled, store=address) as publisher:
            report = publisher.publish(zoo.bf16(setup, "A"))
            assert served_logprobs(server.complete()) == zoo.cold(setup, "A").logprobs
        assert report.version == 3
    with serving(address, "--pin", "2") as server:
        assert_comes_to_serve(server, 2, "A+")
