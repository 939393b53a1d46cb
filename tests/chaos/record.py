"""What all of the run's processes share, in files that outlive them."""

import json
import time
from pathlib import Path
from typing import NamedTuple

WORK = Path("/run/chaos")
CONTENTS = 4  # two unrelated models, and a small step away from each


class Version(NamedTuple):
    """One call of `publish`, whatever its label. A later one is greater."""

    job: int  # counts the trainer's restarts
    step: int  # may go back in a restart

    def __str__(self):
        return f"{self.job}.{self.step}"

    @property
    def content(self):
        return self.step % CONTENTS

    @property
    def given_label(self):
        """Negative, so that it is never taken for one that ckptsync chose."""
        return -(self.job * 100_000 + self.step)


START = Version(0, 0)  # the replicas' start-up weights


def checkpoint_of(content):
    return WORK / f"content{content}"


def set_up():
    (WORK / "labels").mkdir(parents=True)
    for name in ("violations", "journal"):
        (WORK / name).touch()


def _append(path, line):
    with open(path, "a") as file:
        file.write(line + "\n")


def _lines(path):
    return path.read_text().split("\n")[:-1]  # the last may be half written


def violation(kind, who, details):
    _append(WORK / "violations", f"{kind} on {who}: {details!s:.500}".replace("\n", " "))


def violations():
    return _lines(WORK / "violations")


def note_label(label, version):
    _append(WORK / "labels" / str(label), json.dumps(version))


def versions_sent_as(label):
    """A label that no replica ever had may be picked again."""
    if label is None:
        return [START]
    return [Version(*json.loads(line)) for line in _lines(WORK / "labels" / str(label))]


class Event(NamedTuple):
    """`time` is when a publish had returned, or when a request was about to begin. All processes share that clock."""

    time: float
    kind: str  # "return", "answer" or "refusal"
    who: str
    tags: list[str]  # of the replica, or of those that the publisher knew of and did not name as stragglers
    version: Version | None = None
    label: int | None = None
    noted: float = 0.0  # when it was over


now = time.monotonic


def tag_of(name):
    """What tells one start of a replica from another: a server's HTTP address, or else its process."""
    process, _, address = name.partition("@")
    return address or process.split("-")[-2]


def note(event):
    _append(WORK / "journal", json.dumps(event._replace(noted=now())))


class Journal:
    def __init__(self):
        self._offset = 0

    def news(self):
        """The events that were noted since the last call."""
        with open(WORK / "journal", "rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        events = (Event(*json.loads(line)) for line in lines)
        return [event._replace(version=Version(*event.version)) if event.version else event for event in events]
