"""What a commit does when the source is bad, the model is damaged, or a rank fails."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.config import MultiModalConfig

import ckptsync
from ckptsync.vllm_release import installed_release
from tests.support.engines import PROMPT, Setup, assert_same, counting, observe

SETUP = Setup("dense", tp=2, fp8_kv=True)
K_SCALE, UP = "model.layers.1.self_attn.k_scale", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def llm(zoo):
    for version in ("A", "A+", "B"):
        zoo.cold(SETUP, version)
    with zoo.start(SETUP, "dummy") as llm:
        yield llm


@pytest.fixture
def rig(llm, zoo):
    """The engine, attached and serving version 1, which is A."""
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address) as replica:
        publisher.publish(zoo.tensors(SETUP, "A"), version=1)
        addresses = llm.collective_rpc("addresses")

        def assert_serves(label, version):
            assert_same(observe(llm), zoo.cold(SETUP, version))
            assert (replica.version, llm.get_weight_version()) == (label, str(label))
            assert llm.collective_rpc("addresses") == addresses

        a, b = (zoo.tensors(SETUP, version) for version in "AB")
        yield SimpleNamespace(
            publish=counting(publisher, replica), replica=replica, assert_serves=assert_serves, a=a, b=b
        )


def without_kv_scales(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}


def generate(llm, max_tokens=4):
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    return llm.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)[0].outputs[0]


def assert_refuses_requests(llm):
    with pytest.raises(ckptsync.SyncError, match="no valid weights"):
        generate(llm)
    with pytest.MonkeyPatch.context() as patch:  # as a front end would that knows nothing of ckptsync
        patch.setattr(llm.llm_engine.engine_core, "ckptsync_serving", True, raising=False)
        patch.setattr(llm.llm_engine.engine_core, "ckptsync_refusal", None, raising=False)
        output = generate(llm)
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])


def test_a_dummy_start_answers_nothing_until_a_whole_version_is_committed(llm, zoo):
    assert_refuses_requests(llm)
    weights = without_kv_scales(zoo.tensors(SETUP, "A"))
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address) as replica:
        with pytest.raises(ckptsync.SyncError, match=r"holds no real .* Publish the whole model"):
            publisher.publish({UP: weights[UP]}, partial=True)
        assert_refuses_requests(llm)

        llm.collective_rpc("plant", args=("raise", 1))
        with pytest.raises(ckptsync.SyncError, match=r"planted fault.* serves nothing"):
            publisher.publish(weights)
        assert replica.version is None
        assert_refuses_requests(llm)

        publisher.publish(weights)
        assert_same(observe(llm), zoo.cold(SETUP, "A"))  # with the checkpoint's kv scales, not the dummy loader's


def test_a_new_kv_scale_reaches_every_copy(rig, llm):
    rig.publish({"model.layers.0.self_attn.k_proj.k_scale": torch.tensor([0.125])}, partial=True)
    for contents in llm.collective_rpc("contents"):
        for copy in ("k_scale", "_k_scale", "_k_scale_float", "_k_scale_cpu"):
            assert contents[f"model.layers.0.self_attn.attn.{copy}"].split()[0] == "0.125"


@pytest.mark.parametrize("how", ["deleted", "zeroed", "reset", "randomized"])
def test_lost_kv_scales_come_back_at_their_addresses(rig, llm, zoo, how):
    llm.collective_rpc("damage_kv_scales", args=(how,))
    assert llm.collective_rpc("contents") != zoo.cold(SETUP, "A").contents
    rig.publish(without_kv_scales(rig.a), version=2)
    rig.assert_serves(2, "A")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({K_SCALE: torch.tensor(0.0)}, rf"{K_SCALE} is 0.0 .* must be positive"),
        ({K_SCALE: torch.tensor(-1.0)}, rf"{K_SCALE} is -1.0 .* must be positive"),
        ({K_SCALE: torch.tensor(torch.nan)}, rf"{K_SCALE} is nan .* must be positive"),
        ({UP: torch.full((512, 256), torch.nan)}, rf"{UP} has 131072 NaN values .* Check the training step"),
        ({UP: torch.zeros(640, 256)}, rf"{UP} has shape \[640, 256\], but .* \[512, 256\]. Publish the whole"),
        ({UP: None}, rf"missing {UP}. .* partial=True"),
        ({UP.replace("up_", "upper_"): torch.zeros(1)}, rf"upper_proj.weight is not .* nearest name is {UP}"),
        ({UP: torch.zeros(512, 256, dtype=torch.float8_e4m3fn)}, rf"{UP} is FP8 .* Add {UP}_scale_inv"),
    ],
    ids=["zero scale", "negative scale", "NaN scale", "NaN", "shape", "missing", "unknown", "FP8 alone"],
)
def test_a_bad_source_is_refused_before_any_write(rig, change, message):
    source = {name: tensor for name, tensor in (rig.b | change).items() if tensor is not None}
    with pytest.raises(ckptsync.SyncError, match=rf"{message}.* Version 2 was not sent; replicas still serve 1"):
        rig.publish(source)
    rig.assert_serves(1, "A")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_in_mid_commit_on_one_rank_is_undone_on_all(rig, llm, rank):
    llm.collective_rpc("plant", args=("raise", rank))
    with pytest.raises(ckptsync.SyncError, match=rf"Rank {rank}: MemoryError: planted fault. It still serves 1"):
        rig.publish(rig.b)
    rig.assert_serves(1, "A")
    rig.publish(rig.b)
    rig.assert_serves(2, "B")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_in_a_patch_on_one_rank_is_undone_on_all(rig, llm, zoo, rank):
    llm.collective_rpc("fail_next_patch", args=(rank,))
    with pytest.raises(ckptsync.SyncError, match=rf"Rank {rank}: MemoryError: planted fault. It still serves 1"):
        rig.publish(zoo.tensors(SETUP, "A+"))
    rig.assert_serves(1, "A")
    assert rig.publish(zoo.tensors(SETUP, "A+")).commit_reason is None
    rig.assert_serves(2, "A+")


def test_weights_that_drifted_on_one_rank_are_healed_by_a_reload(rig, llm, zoo):
    llm.collective_rpc("swap_two_rows", args=(1,))
    report = rig.publish(zoo.tensors(SETUP, "A+"))
    assert report.commit_reason == "model.layers.1.mlp.down_proj.weight has changed since the last commit"
    rig.assert_serves(2, "A+")
    assert rig.publish(rig.a).commit_reason is None
    rig.assert_serves(3, "A")


def test_a_small_step_that_is_reloaded_says_why(llm, zoo):
    with ckptsync.Publisher("tcp://127.0.0.1:0") as publisher, ckptsync.attach(llm, publisher.address, commit="reload"):
        publisher.publish(zoo.tensors(SETUP, "A"))
        report = publisher.publish(zoo.tensors(SETUP, "A+"))
    assert (report.commit, report.commit_reason) == ("reload", "the commit setting is 'reload'")
    assert_same(observe(llm), zoo.cold(SETUP, "A+"))


@contextlib.contextmanager
def disguised(rig, llm, what):
    """The engine serves version 3, which is A as that layer makes it."""
    llm.collective_rpc("disguise", args=(what,))
    try:
        rig.publish(rig.b, version=2)
        rig.publish(rig.a, version=3)
        yield
    finally:
        llm.collective_rpc("disguise", args=(None,))
        rig.publish(rig.b, version="restored")


def test_a_layer_with_an_unknown_hook_does_not_make_the_commit_a_reload(rig, llm, zoo):
    with disguised(rig, llm, "hook"):
        assert rig.publish(zoo.tensors(SETUP, "A+"), version=4).commit_reason is None
        rig.assert_serves(4, "A+")


def test_a_layer_is_not_reloaded_alone_from_a_damaged_mirror(rig, llm, zoo):
    name = "model.layers.0.self_attn.o_proj.weight"
    with disguised(rig, llm, "hook"):
        llm.collective_rpc("damage_mirror", args=(1, name))
        with pytest.raises(ckptsync.SyncError, match=rf"{name} was found damaged"):
            rig.publish(zoo.tensors(SETUP, "A+"), version=4)
        rig.assert_serves(3, "A")
        rig.publish(zoo.tensors(SETUP, "A+"), version=5)
        rig.assert_serves(5, "A+")


def test_a_layer_that_differs_from_the_one_that_was_probed_is_reloaded_alone(rig, llm, zoo):
    with disguised(rig, llm, "liar"):
        assert rig.publish(zoo.tensors(SETUP, "A+"), version=4).commit == "patch"
        patched = observe(llm)
        rig.publish(rig.b, version=5)
        assert rig.publish(zoo.tensors(SETUP, "A+"), version=6).commit == "reload"
        assert_same(patched, observe(llm))
        assert patched.contents != zoo.cold(SETUP, "A+").contents


@pytest.mark.parametrize(("fault", "message"), [("raise", "planted fault"), ("parameter data", "pointer check")])
def test_a_failure_in_reloading_one_layer_is_undone(rig, llm, zoo, fault, message):
    with disguised(rig, llm, "hook"):
        llm.collective_rpc("plant", args=(fault, 1))
        with pytest.raises(ckptsync.SyncError, match=message):
            rig.publish(zoo.tensors(SETUP, "A+"), version=4)
        rig.assert_serves(3, "A")


@pytest.mark.parametrize("times", [1, 2], ids=["once", "in the undo too"])
@pytest.mark.parametrize(
    ("fault", "moved"),
    [("parameter data", "o_proj.weight"), ("parameter object", "o_proj.weight"), ("buffer", "attn._k_scale")],
)
def test_a_reallocation_in_a_commit_trips_the_pointer_check_and_is_undone(rig, llm, fault, moved, times):
    llm.collective_rpc("plant", args=(fault, 1, times))
    with pytest.raises(ckptsync.SyncError, match=rf"pointer check .* model.layers.0.self_attn.{moved} \(address"):
        rig.publish(rig.b)
    rig.assert_serves(1, "A")


def test_the_pointer_check_covers_plain_attributes(rig, llm):
    llm.collective_rpc("plant", args=("attribute",))
    with pytest.raises(ckptsync.SyncError, match=r"model.layers.0.self_attn.o_proj.derived \(address"):
        rig.publish(rig.b)
    llm.collective_rpc("remove_planted_attribute")
    rig.assert_serves(1, "A")


@pytest.mark.parametrize("version", ["A+", "B"])
def test_a_parameter_that_moved_between_syncs_stops_the_next_before_any_write(rig, llm, zoo, version):
    llm.collective_rpc("swap_final_norm")
    with pytest.raises(ckptsync.SyncError, match=r"model.norm.weight \(address.* since the replica attached"):
        rig.publish(zoo.tensors(SETUP, version))
    llm.collective_rpc("swap_final_norm")
    rig.assert_serves(1, "A")


def test_an_engine_that_cannot_undo_serves_nothing_until_it_is_repaired(rig, llm):
    llm.collective_rpc("plant", args=("raise", 0, 4))  # the commit, its undo, the return to 1, and that one's undo
    with pytest.raises(ckptsync.SyncError, match=r"Undoing it failed too.* serves nothing"):
        rig.publish(rig.b)
    assert_refuses_requests(llm)
    assert rig.replica.version is None
    for _ in range(2):  # the first may overtake the return to version 1, and meet the fault in its place
        with contextlib.suppress(ckptsync.SyncError):
            rig.publish(rig.b, version=2)
    rig.assert_serves(2, "B")


def test_a_sync_from_another_thread_lands_between_two_steps_of_generate(rig, llm):
    outputs = []
    thread = threading.Thread(target=lambda: outputs.append(generate(llm, max_tokens=200)))
    thread.start()
    while not llm.llm_engine.has_unfinished_requests():
        time.sleep(0.01)
    for step in range(2, 6):
        rig.publish(rig.b if step % 2 else rig.a, version=step)
    thread.join()
    assert len(outputs[0].token_ids) == 200
    assert len(outputs[0].weight_versions) > 1
    rig.assert_serves(5, "B")


def test_an_engine_that_was_paused_stays_paused(rig, llm):
    llm.sleep(level=0)
    rig.publish(rig.b)
    assert llm.llm_engine.is_sleeping()
    llm.wake_up(["scheduling"])
    rig.assert_serves(2, "B")


def only_on(*releases):
    return pytest.mark.skipif(installed_release() not in releases, reason=f"refused only on vLLM {releases}")


@pytest.mark.parametrize(
    ("part", "field", "value", "name"),
    [
        pytest.param(
            *("model_config", "multimodal_config", MultiModalConfig(), "Install vLLM 0.35"), marks=only_on("0.34")
        ),
        pytest.param(
            *("aux_output_config", "enable_return_routed_experts", True, "--enable-return-routed-experts"),
            marks=only_on("0.34", "0.35"),
        ),
        pytest.param("aux_output_config", "object_key_prefix", "run", "object_key_prefix"),
        ("scheduler_config", "scheduler_cls", "their.Scheduler", "--scheduler-cls their.Scheduler"),
    ],
)
def test_keeping_cache_is_refused_while_later_requests_could_hit_it(llm, monkeypatch, part, field, value, name):
    monkeypatch.setattr(getattr(llm.llm_engine.vllm_config, part), field, value, raising=False)
    with pytest.raises(ckptsync.SyncError, match=name):
        ckptsync.attach(llm, "tcp://127.0.0.1:1", in_flight="keep")
