"""What all of the run's processes share: the labels' meaning, and a record of violations that outlives them."""

from pathlib import Path
from typing import NamedTuple

WORK = Path("/run/chaos")
CONTENTS = 4  # two unrelated models, and a small step away from each


class Label(NamedTuple):
    job: int  # counts the trainer's restarts
    step: int  # may go back in a restart

    def __str__(self):
        return f"{self.job}.{self.step}"

    @classmethod
    def parse(cls, text):
        """Replicas start on content 0, with no label."""
        return cls(0, 0) if text in (None, "default") else cls(*map(int, text.split(".")))

    @property
    def content(self):
        return self.step % CONTENTS


def checkpoint_of(content):
    return WORK / f"content{content}"


def violation(kind, who, details):
    with open(WORK / "violations", "a") as file:
        file.write(f"{kind} on {who}: {details!s:.500}".replace("\n", " ") + "\n")


def violations():
    return (WORK / "violations").read_text().splitlines()
