"""`ckptsync selftest`, and `serve` on a release that it does not know, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ckptsync
from tests.support.builds import environment, planted, renumbered_vllm
from tests.support.engines import Server, Setup, served_logprobs

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

UNKNOWN = "0.99.0"
CHECKS = ["cold start", "live start", "reload", "patch", "labels", "prefix cache", "undo", "kv scales"]
ALL = [f"{check} (dense model)" for check in CHECKS] + [f"{check} (MoE model)" for check in CHECKS[:-1]]


def run(*args, env):
    return subprocess.run([sys.executable, *map(str, args)], env=env, capture_output=True, text=True)


def passed(output):
    return re.findall(r"passed: (.* model\)), in", output)


def take_log(output):
    log = Path(re.search(r"The log is (\S+\.log)", output)[1])
    text = log.read_text()
    log.unlink()
    return text


def test_it_passes_on_the_installed_vllm(tmp_path):
    result = run("-m", "ckptsync", "selftest", env=environment(tmp_path))
    assert result.returncode == 0, result.stderr
    assert passed(result.stderr) == ALL


def test_where_graphs_hold_the_kv_scales_it_passes_on_their_refusal(tmp_path):
    site = planted(tmp_path / "site", "graphs_hold_the_kv_scales")
    result = run("-m", "ckptsync", "selftest", env=environment(tmp_path, site))
    assert result.returncode == 0, result.stderr
    assert passed(result.stderr) == ALL


FAULTS = {
    "worker_cannot_start": ("live start", "AttributeError: this vLLM has no _k_scale"),
    "reload_leaves_the_weights": ("reload", "After a reload, the engine differs from a cold start in lm_head.weight"),
    "patch_writes_nothing": ("patch", "After a patch, the engine differs from a cold start in lm_head.weight"),
    "label_comes_late": ("labels", "a token of the new weights has the old label"),
    "prefix_cache_is_kept": ("prefix cache", "'keep', a request after a commit used cache that the old weights"),
    "kept_request_fills_the_cache": ("prefix cache", "used the cache of one that ran across a commit"),
    "undo_keeps_the_new_bytes": ("undo", "After a patch that failed, the engine differs from a cold start"),
    "one_copy_of_a_kv_scale_stays": ("kv scales", "a cold start in model.layers.0.self_attn.attn._v_scale_float"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_fails_at_the_check_that_a_planted_fault_belongs_to(tmp_path, fault):
    check, complaint = FAULTS[fault]
    result = run("-m", "ckptsync", "selftest", env=environment(tmp_path, planted(tmp_path / "site", fault)))
    assert result.returncode == 1, result.stderr
    assert f"The check that failed is {check} (dense model)." in result.stderr
    assert complaint in result.stderr
    assert complaint in take_log(result.stderr)
    assert passed(result.stderr) == ALL[: CHECKS.index(check)]


def test_an_unknown_release_is_served_after_a_pass_and_refused_after_a_failure(zoo, tmp_path):
    setup, site = Setup("dense"), renumbered_vllm(tmp_path / "site", UNKNOWN)
    model, env = zoo.bf16(setup, "A"), environment(tmp_path, site)
    library = "-c", f"import ckptsync; ckptsync.vllm_args({str(model)!r})"
    assert "has not passed the self-test" in run(*library, env=env).stderr

    def serve(name, env):
        with (
            ckptsync.Publisher("tcp://127.0.0.1:0") as publisher,
            Server.ckptsync(model, publisher.address, tmp_path / name, env=env) as server,
        ):
            server.wait_for(publisher)
            publisher.publish(zoo.bf16(setup, "B"))
            assert server.http.get("/version").json() == {"version": UNKNOWN}
            assert served_logprobs(server.complete()) == zoo.cold(setup, "B").logprobs
        return server.log.read_text()

    assert passed(serve("first", env)) == ALL
    assert run(*library, env=env).returncode == 0
    assert "self-test" not in serve("second", env)

    faulty = environment(tmp_path, site, planted(tmp_path / "fault", "reload_leaves_the_weights"))
    take_log(run("-m", "ckptsync", "selftest", env=faulty).stderr)
    failure = "failed the self-test. The check that failed is reload (dense model)."
    assert failure in run(*library, env=env).stderr
    refused = run("-m", "ckptsync", "serve", model, "--from", "tcp://127.0.0.1:1", "--host", "127.0.0.1", env=faulty)
    assert refused.returncode == 1
    assert failure in refused.stderr
    take_log(refused.stderr)
