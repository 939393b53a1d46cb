import pytest

from tests.protocol import bugs, schedules
from tests.protocol.outside import Violation

OUTCOMES = ("commit", "halt", "partial update", "delta sync", "fp8 sync", "bf16 sync", "DeadlineError", "ReplicaError")
OUTCOMES += ("commit in sleep", "default label", "straggler", "kept scale", "refused source", "damage found")
OUTCOMES += ("new layout served at once", "older version read: done", "older version read: busy")
OUTCOMES += ("older version read: lost", "newest version read: damaged")


def test_under_any_faults_each_replica_holds_one_published_version_and_all_converge():
    seen = schedules.run(range(130))
    events = (*schedules.FAULTS, *schedules.UNRULY_FAULTS, *schedules.COMMIT_FAULTS, "fault within a commit", *OUTCOMES)
    assert [event for event in events if seen[event] < 5] == []


@pytest.mark.long
def test_damage_that_foresees_a_change_breaks_no_rule():
    seen = schedules.run(range(150), [*schedules.FORESIGHT, "trainer restart", "new layout", "cut", "sleep"])
    assert min(seen[fault] for fault in schedules.FORESIGHT) > 100


def test_a_seed_fixes_a_schedule():
    assert schedules.run(range(3)) == schedules.run(range(3))


SLOW = [*bugs.RARE, bugs.start_up_weights_are_never_withdrawn, bugs.a_vanished_replica_is_forgotten]


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=[pytest.mark.long] * (bug in SLOW)) for bug in (*bugs.COMMON, *bugs.RARE)]
)
def test_a_planted_bug_is_found(bug, monkeypatch):
    bug(monkeypatch.setattr)
    with pytest.raises(Violation):
        schedules.run(range(2000), *bugs.RARE.get(bug, ()))
