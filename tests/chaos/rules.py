"""The rules that no process can check alone. They are judged from the journal."""

import collections

from tests.chaos.record import START


def judge(events):
    """Returns the first breach of each rule by each party, and how much the rules had to judge."""
    breaches, counts = {}, collections.Counter()
    promised, synced, carried = {}, set(), {}

    def breach(kind, event, details):
        breaches.setdefault((kind, event.who), f"{kind} on {event.who}: {details}")

    for event in sorted(events, key=lambda event: event.time):
        if event.kind == "return":
            promised |= dict.fromkeys(event.tags, event.version)
            synced.update(event.tags)
        elif event.kind == "refusal":
            counts["refusals before a first sync"] += 1
            if event.tags[0] in synced:
                breach("failed request", event, f"{event.tags[0]} had synced, but refused as if it had not")
        else:
            [tag] = event.tags
            counts["answers held to a returned publish"] += tag in promised
            if event.version < promised.get(tag, START):
                details = f"{tag} answered from {event.version}, after the publish of {promised[tag]} had returned"
                breach("stale answer", event, details)
            if event.version != START:
                synced.add(tag)

        is_chosen = event.label is not None and event.label > 0
        if is_chosen and carried.setdefault(event.label, event.version) != event.version:
            breach("reused label", event, f"{carried[event.label]} and {event.version} are both {event.label}")
    counts["labels that ckptsync chose"] = len(carried)
    counts["jobs with such labels"] = len({version.job for version in carried.values()})
    return list(breaches.values()), counts
