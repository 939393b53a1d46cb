"""The chaos run's judge, at the edges of its rules."""

import pytest

from tests.chaos.record import START, Event, Version
from tests.chaos.rules import Judge

OLD, NEW = Version(1, 9), Version(2, 5)  # a restarted trainer's steps go back


def returned(time, version, label=None, tags=("a",)):
    return Event(time, "return", "trainer", list(tags), version, label, noted=time)


def answered(time, version, label=None, tag="a"):
    return Event(time, "answer", "module", [tag], version, label, noted=time + 0.5)


def refused(time, tag="a"):
    return Event(time, "refusal", "module", [tag])


CASES = {
    "old after the return": ([answered(2, OLD), returned(1, NEW)], ["stale answer"]),
    "start-up weights after the return": ([returned(1, NEW), answered(2, START)], ["stale answer"]),
    "old, but begun before the return": ([returned(2, NEW), answered(1, OLD)], []),
    "old, but a straggler": ([returned(1, NEW, tags="b"), answered(2, OLD)], []),
    "a straggler that goes back": ([returned(1, OLD), returned(2, NEW, tags=""), answered(3, START)], ["stale answer"]),
    "one chosen label on two replicas": ([answered(1, OLD, 7), answered(2, NEW, 7, "b")], ["reused label"]),
    "one chosen label in two reports": ([returned(1, OLD, 7), returned(2, NEW, 7)], ["reused label"]),
    "one given label twice": ([answered(1, OLD, -7), answered(2, NEW, -7)], []),
    "a refusal before the first sync": ([answered(1, START), refused(2), answered(3, OLD)], []),
    "a refusal while the first answer is on its way": ([answered(1, OLD), refused(1.2)], []),
    "a refusal after an answer": ([answered(1, OLD), refused(2)], ["failed request"]),
    "a refusal after the return": ([returned(1, OLD), refused(2)], ["failed request"]),
}


@pytest.mark.parametrize(("events", "kinds"), CASES.values(), ids=CASES)
def test_a_journal_breaks_these_rules(events, kinds):
    judge = Judge()
    for event in events:
        judge.add(event)
    assert [line.split(" on ")[0] for line in judge.breaches()] == kinds
