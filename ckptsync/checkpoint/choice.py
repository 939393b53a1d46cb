"""Which files of a folder are the checkpoint.

transformers takes the file that the config names, else model.safetensors, else the index's files, else
pytorch_model.bin, and puts an adapter on top. vLLM takes Mistral's consolidated files, else the index's, else every
safetensors file. A folder from which the two would take different weights is refused.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptsync.checkpoint.documents import read_object
from ckptsync.checkpoint.findings import Finding, error, warning
from ckptsync.checkpoint.names import decoder_layer
from ckptsync.checkpoint.repos import Folder, Repo
from ckptsync.checkpoint.shards import INDEX, NUMBERED, FileTensor, read_shards, siblings
from ckptsync.errors import InputError, listed

SINGLE = "model.safetensors"
ADAPTER = "adapter_config.json"
UNMERGED = "adapter-unmerged"
NEWER_COPY = "copy-newer"
NEWER_S = 600  # files that were copied or downloaded together are seldom further apart
COMPARED_TENSORS, COMPARED_BYTES = 64, 1024

_TRAINER_STATE = re.compile(r"(optim|scheduler|rng_state|random_states|training_(args|state)|trainer_state)")
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_COPY = re.compile(r"(pytorch_)?model\b.*\.(safetensors|bin)")
# Mistral's names for the tensors whose bytes are the same in both formats. Its wq and wk are permuted.
_MISTRAL = {
    "attention.wv.weight": "self_attn.v_proj.weight",
    "attention.wo.weight": "self_attn.o_proj.weight",
    "feed_forward.w2.weight": "mlp.down_proj.weight",
}


class Choice(NamedTuple):
    files: list[str]  # with any that should be there and are not
    weight_map: dict[str, str]  # the index's, or empty
    refusal: Finding | None = None  # why there are no files


def choose(repo: Repo, config: dict[str, Any]) -> Choice:
    """The files that both loaders would take, or the reason why the folder is refused."""
    names = repo.names()
    if ADAPTER in names:
        message = f"{repo.locate('')} holds a peft adapter ({ADAPTER}), which transformers applies and vLLM does not."
        cure = (
            "Publish the peft model itself, or use the folder that merge_and_unload().save_pretrained() writes. "
            "If you mean the weights without it, move the adapter's files out."
        )
        return Choice([], {}, error(UNMERGED, ADAPTER, message, cure))
    index = read_index(repo) if INDEX in names else {}
    files = sorted(set(index.values())) if index else _unindexed(names)
    refusal = next(_disagreements(repo, names, files, config.get("transformers_weights")), None)
    return Choice([], {}, refusal) if refusal else Choice(files, index)


def read_index(repo: Repo) -> dict[str, str]:
    index = read_object(repo, INDEX).get("weight_map")
    if not index or not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise InputError(f"{repo.locate(INDEX)} has no weight_map from tensors to files. Save the model again.")
    return {name: file.removeprefix("./") for name, file in index.items()}


def _unindexed(names: list[str]) -> list[str]:
    """The safetensors files of a folder without an index, with any that their numbering implies."""
    found = [name for name in names if name.endswith(".safetensors") and not _TRAINER_STATE.match(name)]
    found = sorted(set(found) - set(_consolidated(names))) or found
    implied = set(found)
    for files in _numbered_sets(found):
        from_zero = any(int(match[2]) == 0 for match in map(NUMBERED.fullmatch, files) if match)
        implied.update(siblings(files[0], first=0 if from_zero else 1))
    return sorted(implied)


def _numbered_sets(names: list[str]) -> list[list[str]]:
    sets: dict[str, list[str]] = {}
    for name in filter(NUMBERED.fullmatch, names):
        sets.setdefault(NUMBERED.sub(r"\1\3", name), []).append(name)
    return list(sets.values())


def _consolidated(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith("consolidated") and name.endswith(".safetensors")]


def _ambiguous(names: list[str], message: str, cure: str) -> Finding:
    return error("files-ambiguous", names, message, cure)


def _disagreements(repo: Repo, names: list[str], files: list[str], named: Any) -> Iterator[Finding]:
    """The ways in which transformers would load other files than vLLM's `files`. `named` is the config's choice."""
    indexed, pickled = INDEX in names, [name for name in _PICKLED if name in names]
    if not files:
        return
    if named:
        if [named] != files and not (indexed and named == INDEX):
            message = f"transformers would load {named}, as the config says, and vLLM would load {listed(files, 2)}."
            yield _ambiguous(files, message, "Remove the stale files, or the config's transformers_weights.")
    elif indexed and SINGLE in names and SINGLE not in files:
        message = f"transformers would load {SINGLE}, and vLLM would load the shards that {INDEX} lists."
        if any(repo.size(file) is not None for file in files):
            yield _ambiguous([SINGLE, INDEX], message, f"Remove the stale one: {SINGLE}, or the index and its shards.")
        else:
            cure = "None of those is there. Remove the index if an earlier save left it, or else fetch its shards."
            yield _ambiguous([SINGLE, INDEX], message, cure)
    elif not indexed and SINGLE not in names and pickled:
        message = f"transformers would load {pickled[0]}, and vLLM would load {listed(files, 2)}."
        yield _ambiguous([pickled[0], *files], message, "Remove the stale one.")
    if indexed:
        return
    stems: dict[str, str] = {}
    for first, *_ in _numbered_sets([file for file in files if file in names]):
        other = stems.setdefault(NUMBERED.sub(r"\1", first), first)
        if other != first:
            message = f"{other} and {first} are shards of two different saves, and no index says which counts."
            yield _ambiguous([other, first], message, "Remove the stale set.")


def check_strays(choice: Choice) -> Iterator[Finding]:
    """Finds files beside model.safetensors that vLLM would load too, and transformers would not."""
    others = [file for file in choice.files if file != SINGLE]
    if others and SINGLE in choice.files and not choice.weight_map:
        message = f"transformers would load {SINGLE} alone, and vLLM would load {listed(others, 2)} too."
        yield _ambiguous(others, message, f"Move out what is no part of the model, or list every part in {INDEX}.")


def check_consolidated(repo: Repo, choice: Choice, tensors: dict[str, FileTensor]) -> Iterator[Finding]:
    """Compares samples of the weights with Mistral's consolidated copy of them, which vLLM prefers."""
    if not (copies := [name for name in _consolidated(repo.names()) if name not in choice.files]):
        return
    ours = {_place(name): tensor for name, tensor in tensors.items()}
    pairs = [(each, ours.get(_place(name))) for name, each in read_shards(repo, copies, {})[0].items()]
    alike = [(a, b) for a, b in pairs if b and (a.dtype, a.shape) == (b.dtype, b.shape)]

    def head(tensor: FileTensor) -> bytes:
        return repo.read(tensor.file, tensor.start, min(tensor.stop, tensor.start + COMPARED_BYTES))

    for theirs, own in alike[:: len(alike) // COMPARED_TENSORS + 1]:
        if head(theirs) != head(own):
            message = f"transformers would load {own.file}, and vLLM would load {theirs.file}: {own.name} differs."
            yield _ambiguous([own.file, theirs.file], message, "Remove the stale one.")
            return


def _place(name: str) -> tuple[int | None, str]:
    """A tensor's layer and its name within the layer, spelled alike for Mistral's format and that of transformers."""
    if (layer := decoder_layer(name)) is None:
        return None, name
    rest = name.partition("layers.")[2].partition(".")[2]
    return layer, _MISTRAL.get(rest, rest)


def check_newer_copies(repo: Repo, choice: Choice) -> Iterator[Finding]:
    """Warns of weight files that both loaders pass over, though they look like a later save."""
    copies = [name for name in repo.names() if _COPY.fullmatch(name) and name not in choice.files]
    if not copies or not isinstance(repo, Folder):
        return
    written = max(os.path.getmtime(repo.path / file) for file in choice.files)
    for name in copies:
        if repo.size(name) and os.path.getmtime(repo.path / name) > written + NEWER_S:
            message = f"{name} is newer than {choice.files[0]}, but transformers, vLLM and ckptsync pass it over."
            yield warning(NEWER_COPY, name, message, "If it has the weights that you mean, save them to a new folder.")
