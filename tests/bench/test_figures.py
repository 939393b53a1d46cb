"""The arithmetic between samples and verdicts, and the workload that is sampled."""

import json
import re
from functools import partial

import pytest
import torch

from benchmarks import grpo
from ckptsync.bench.diffing import take_changes
from ckptsync.bench.methods import gaps
from ckptsync.bench.model import RandomQwen3
from ckptsync.bench.ratios import ratios
from ckptsync.bench.stats import interleave, summarize
from ckptsync.bench.table import tables
from ckptsync.bench.workload import Pair


def rows(contenders):
    return {name: summarize([sample]) for name, sample in contenders.items()}


def verdicts(results):
    return {ratio["name"]: (ratio["value"], ratio["met"]) for ratio in ratios(results)}


def test_a_summary_has_the_median_and_range_of_numbers_and_every_distinct_text():
    summary = summarize([{"s": s, "commit": c, "why": None} for s, c in ((9, "reload"), (1, "patch"), (2, "patch"))])
    assert summary == {"s": {"median": 2, "min": 1, "max": 9, "samples": [9, 1, 2]}, "commit": ["patch", "reload"]}


def test_rounds_interleave_and_take_turns_to_go_first():
    order = []
    interleave({name: partial(lambda name: order.append(name) or {}, name) for name in "ab"}, rounds=2)
    assert "".join(order) == "abba"


def test_gaps_count_only_from_the_start_of_the_update():
    seen = gaps([0, 9, 10, 12, 15, 17, 18], old=5, started=11)
    assert seen == {"usual_gap_s": 5, "longest_gap_s": 3, "commit_gap_s": 2, "staging_tokens": 2}


def test_ratios_face_the_best_baseline_and_leave_out_what_was_not_measured():
    standard = {
        "ckptsync": dict(pause_s=1, total_s=4, wire_bytes=10, write_s=0),
        "reload": dict(pause_s=9, total_s=10),
        "reload-mapped": dict(pause_s=8, total_s=4, wire_bytes=6000),
        "sparse-disk": dict(pause_s=7, total_s=8, wire_bytes=30),
        "quantizing": dict(total_s=1),
        "copy of FP8": dict(total_s=1),
    }
    assert verdicts({"standard": rows(standard)}) == {
        "Standard step, until served: ours / reload": (0.4, None),
        "Standard step, until served: ours / reload-mapped": (1, True),
        "Standard step, until served: ours / sparse-disk": (0.5, None),
        "Standard step, pause: best baseline / ours": (7, False),
        "until served / quantizing": (4, None),
        "bytes: reload-mapped / ours": (600, False),
        "bytes: sparse-disk / ours": (3, True),
    }


@pytest.mark.parametrize("workload", ["dense", "denser", "full"])
@pytest.mark.parametrize(("seconds", "met"), [(3, True), (3.1, False)])
def test_other_updates_may_take_half_as_long_again_as_the_mapped_reload(workload, seconds, met):
    measured = rows({"ckptsync": dict(total_s=seconds), "reload-mapped": dict(total_s=2)})
    assert list(verdicts({workload: measured}).values()) == [(seconds / 2, met)]


def test_results_are_printed_as_markdown():
    standard = {"ckptsync": summarize([dict(total_s=s, commit="patch") for s in (1, 2, 3)])}
    standard |= rows({"reload-mapped": dict(total_s=1)})
    result = {"workloads": {"standard": standard}, "ratios": ratios({"standard": standard})}
    measures, judgement = ([re.split(r" *\| *", line)[1:-1] for line in t.splitlines()] for t in tables(result))
    assert measures[0] == ["Median (range)", "In all, ms", "Commit"]
    assert set("".join(measures[1])) == {"-"}
    assert measures[2:] == [
        ["Standard step: ckptsync", "2,000 (1,000-3,000)", "patch"],
        ["Standard step: reload-mapped", "1,000", ""],
    ]
    assert judgement[2][1:] == ["2", "at most 1", "**missed**"]


def test_the_wire_rate_leaves_out_the_pause_and_faces_pyzmq_at_its_best():
    tcp = {
        "ckptsync, from FP8": dict(wire_bytes=100, total_s=5, pause_s=1),
        "bare pyzmq, 1 MiB frames": dict(wire_bytes=100, total_s=2),
        "bare pyzmq, 8 MiB frames": dict(wire_bytes=100, total_s=3),
    }
    assert verdicts({"full-tcp": rows(tcp)}) == {"wire rate from FP8 weights / bare pyzmq's": (0.5, False)}


def test_a_stream_that_stood_still_during_one_staging_misses_the_target():
    stream = {"ckptsync": summarize([{"staging_tokens": count} for count in (4, 0, 4)])}
    assert verdicts({"stream": stream}) == {"fewest tokens during staging": (0, False)}


@pytest.mark.parametrize(
    ("step", "uniform", "share"), [(2.5e-7, False, 0.01), (2e-6, False, 0.059), (1e-5, True, 0.25), (None, False, 1)]
)
def test_a_step_changes_the_usual_share_of_values_and_other_ones_in_each_tensor(step, uniform, share):
    pair = Pair({"a": (512, 1024), "b": (512, 1024)})
    pair.step(step, uniform)
    a, b = (pair.versions[0][name] != pair.versions[1][name] for name in "ab")
    assert a.float().mean() == pytest.approx(share, rel=0.1)
    assert (a & b).float().mean() == pytest.approx(share**2, rel=0.5)


def test_the_default_model_is_just_over_500_mb():
    assert 500e6 <= RandomQwen3(500, "float").fp8_bytes < 550e6


@pytest.mark.parametrize(("dtype", "count"), [(torch.float8_e4m3fn, 64), (torch.bfloat16, 64), (torch.float32, 63)])
def test_the_sparse_baseline_finds_exactly_the_changed_elements(dtype, count):
    old = torch.zeros(count)
    new = old.index_put((torch.tensor([0, 9, 10, 62]),), torch.tensor([1, -0.0, 2, 3])).to(dtype)
    old = old.to(dtype)
    indices, values = take_changes(new, old)
    assert (indices.tolist(), values.float().tolist()) == ([0, 9, 10, 62], [1, 0, 2, 3])
    assert [len(found) for found in take_changes(new, old)] == [0, 0]


def test_a_training_run_is_summarized_over_the_steps_that_synced(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("\n".join(json.dumps(dict(wire_bytes=n, pause_s=n, sync_s=n)) for n in (0, 5, 1, 2)))
    assert grpo.summary(path)["total_s"] == {"median": 2, "min": 1, "max": 5, "samples": [5, 1, 2]}
    path.write_text("{}")
    with pytest.raises(ValueError, match="wire_bytes"):
        grpo.summary(path)
