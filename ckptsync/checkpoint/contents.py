"""The one reading of a checkpoint that every command starts from: its files, their tensors, and what is wrong."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ckptsync.checkpoint.choice import Choice, check_consolidated, check_newer_copies, check_strays, choose
from ckptsync.checkpoint.config import language_part, stated_depth
from ckptsync.checkpoint.documents import check_encoding
from ckptsync.checkpoint.findings import Finding, error
from ckptsync.checkpoint.names import decoder_layer
from ckptsync.checkpoint.repos import Repo
from ckptsync.checkpoint.shards import FETCH_AGAIN, INCOMPLETE, INDEX, FileTensor, by_file, read_shards
from ckptsync.checkpoint.zeros import check_end


class Contents(NamedTuple):
    files: list[str]
    tensors: dict[str, FileTensor]  # of the files that are whole
    faults: list[Finding]


def read_contents(repo: Repo, config: dict[str, Any], file: str | None = None) -> Contents:
    """Reads the headers of a whole folder, or of one `file` in it, and probes a few bytes for damage."""
    choice = Choice([file], {}) if file else choose(repo, config)
    if choice.refusal:
        return Contents([], {}, [choice.refusal])
    tensors, faults = read_shards(repo, choice.files, choice.weight_map)
    for found in repo.map(lambda own: list(check_end(partial(repo.read, own[0].file), own)), by_file(tensors)):
        faults += found
    if tensors and not file and all(fault.code == INCOMPLETE for fault in faults):
        faults += check_strays(choice)
        faults += check_consolidated(repo, choice, tensors)
        faults += check_newer_copies(repo, choice)
        faults += _absent_layers(config, tensors)
    if choice.weight_map:
        faults += check_encoding(repo, INDEX)
    return Contents(choice.files, tensors, faults)


def _absent_layers(config: dict[str, Any], tensors: dict[str, FileTensor]) -> Iterator[Finding]:
    if language_part(config).get("block_configs"):  # Nemotron's, in which a layer may be empty
        return
    depth = stated_depth(config)
    absent = set(range(depth)) - {decoder_layer(name) for name in tensors}
    if len(absent) < depth:  # or else the model names its layers in another way
        for name in (f"layers.{number}" for number in absent):
            yield error(INCOMPLETE, name, f"num_hidden_layers is {depth}, but {name} has no tensors.", FETCH_AGAIN)
