"""What is read from a store is input like any other. Damage and forgeries are never served, and break nothing."""

import functools
import json
import os
import random
import re
import shutil
import tracemalloc

import msgspec
import numpy as np
import pytest

import ckptsync
from ckptsync import limits
from ckptsync.store import documents, writer
from ckptsync.store.bucket import Bucket
from ckptsync.store.chain import sha_of
from ckptsync.store.documents import ENTRY, HEADER
from ckptsync.weights import digest
from ckptsync.weights.boxes import table
from tests.support import store_faults as faults
from tests.support.modules import as_bytes, wait_until
from tests.support.store_faults import TOKEN, Striped, open_publisher, step, write

LONG = pytest.mark.long
MOST_BYTES = 64 << 20  # that reading a model of under 1 MiB may allocate


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """For a token or none: the folder of a store with a base, a delta, a delta with an anchor, and another delta."""

    @functools.cache
    def original(token):
        folder = tmp_path_factory.mktemp("original")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writer, "LONGEST_CHAIN", 2)
            write(f"file://{folder}", 1, 2, 3, 4, token=token)
        return folder

    return original


def contents_of(folder):
    return {path: (folder / path).read_bytes() for path in faults.objects(f"file://{folder}")}


def copy_to(address, folder):
    for path, content in contents_of(folder).items():
        Bucket(address).put(path, content)


def try_export(address, label, token=None, holds=None):
    """The refusal, or None if it was exact."""
    try:
        assert faults.differing(faults.exported(address, label, token), faults.stored_step(holds or label)) == []
    except ckptsync.SyncError as error:
        refusal = str(error)
    else:
        return None
    assert all(line.isprintable() for line in refusal.splitlines())
    return refusal


def try_join(address, token=None, holds=None):
    """The refusal, or None if it serves some version exactly. Either way the module has nothing else."""
    module = Striped()
    untouched = as_bytes(module.state_dict())
    with ckptsync.attach(module, address, token=token) as replica:
        wait_until(lambda: replica.version is not None or faults.last_error(replica))
    if replica.version is not None:
        faults.assert_holds(module, step(holds or replica.version))
        return None
    assert as_bytes(module.state_dict()) == untouched
    assert "Error: " not in faults.last_error(replica)  # as a foreign exception would be described
    return faults.last_error(replica)


def flipped(content, others):
    at = len(content) * 2 // 3
    return content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]


HARMS = {
    "flipped": flipped,
    "cut short": lambda content, others: content[: len(content) // 2],
    "emptied": lambda content, others: b"",
    "deleted": lambda content, others: None,
    "swapped": lambda content, others: min(others, key=lambda other: abs(len(other) - len(content))),
}


@pytest.mark.parametrize(
    ("store", "token", "harm"),
    [
        pytest.param(kind, token, harm, marks=() if (kind, token, harm) == ("folder", TOKEN, "flipped") else LONG)
        for kind in ("folder", "s3")
        for token in (None, TOKEN)
        for harm in HARMS
    ],
    indirect=["store"],
)
def test_harm_to_any_object_is_refused_by_name_or_read_around(store, token, harm, originals):
    copy_to(store, originals(token))
    bucket, contents = Bucket(store), contents_of(originals(token))
    for path, content in contents.items():
        harmed = HARMS[harm](content, [other for other in contents.values() if other != content])
        bucket.delete([path]) if harmed is None else bucket.put(path, harmed)
        refusals = [try_export(store, label, token) for label in (2, 4)]
        if harmed is not None or path != documents.MARKER:  # or else a replica waits for the store to be made
            refusals.append(try_join(store, token))
        assert all(store in refusal for refusal in refusals if refusal), path
        bucket.put(path, content)


def test_each_object_that_a_version_needs_is_missed_and_an_earlier_anchor_stands_in_for_a_later(run, originals):
    copy_to(run, originals(None))
    stamps = [faults.chain_of(run).record(number).manifest.stamp for number in range(4)]
    needed = {path for path in faults.objects(run) if f"{stamps[3]}/" in path or path.startswith("blobs/")}
    needed |= {documents.MARKER, documents.manifest_path(2), documents.manifest_path(3)}
    refused = set()
    for path, content in contents_of(originals(None)).items():
        Bucket(run).put(path, flipped(content, ()))
        refused.update([path] if try_export(run, 4) else [])
        Bucket(run).put(path, content)
    assert refused == needed


def test_a_delta_that_is_damaged_leaves_a_running_replica_on_the_version_before(run, tmp_path, originals):
    copy_to(run, originals(None))
    last = faults.read(run, path := documents.manifest_path(3))
    pack = faults.packs_of(run, 3)[0]
    Bucket(run).delete([path])
    with ckptsync.attach(module := Striped(), run) as replica:
        faults.assert_serves(replica, module, 3)
        faults.flip(run, pack, -20)
        Bucket(run).put(path, last)
        wait_until(lambda: "Version 4 was not loaded" in faults.last_error(replica))
        faults.assert_serves(replica, module, 3)
        faults.flip(run, pack, -20)
        faults.assert_serves(replica, module, 4)


def test_a_document_over_the_limit_is_not_read(run, tmp_path, originals):
    copy_to(run, originals(None))
    os.truncate(tmp_path / "run" / documents.manifest_path(3), limits.DOCUMENT_BYTES.most + 1)
    assert "is over the limit" in within_bounds(try_export, run, 4)
    assert faults.kinds(run)[-1] == "damaged"


# Forgeries. Without a token, whoever may write can seal anything.


def within_bounds(function, *args, **options):
    tracemalloc.start()
    try:
        result = function(*args, **options)
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    return result


class Forgery:
    """The first two versions of a store, as plain values that a test changes and then seals again."""

    def __init__(self, original, folder):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        self.address = f"file://{folder}"
        self._chain = chain = faults.chain_of(self.address)
        chain.bucket.delete([documents.manifest_path(2), documents.manifest_path(3), "anchors/0000000002.json"])
        manifests = [chain.record(number).manifest for number in (0, 1)]
        self._indexes = [documents.index_path(documents.share_path(own.stamp, 0, False)) for own in manifests]
        self.entries = [
            chain.index(path, own.shares[0].index)[0].copy() for path, own in zip(self._indexes, manifests, strict=True)
        ]
        self.model, self.cut = (json.loads(chain.blob(sha)) for sha in (manifests[0].model, manifests[0].shares[0].cut))
        self.manifests = json.loads(msgspec.json.encode(manifests))
        self.anchor = json.loads(msgspec.json.encode(chain.anchor(0)))
        self._shas = [manifests[0].model, manifests[0].shares[0].cut, *(own.shares[0].index for own in manifests)]
        self._shas.append(chain.record(0).sha)

    def tensor(self, name):
        return next(tensor for tensor in self.model["tensors"] if tensor[0] == name)

    def boxes(self, name):
        return next(boxes for own, boxes in self.cut if own == name)

    def seal(self):
        chain = self._chain
        new = [chain.put_blob(json.dumps(blob).encode()) for blob in (self.model, self.cut)]
        for path, entries in zip(self._indexes, self.entries, strict=True):
            chain.bucket.put(path, content := HEADER + len(entries).to_bytes(8, "little") + entries.tobytes())
            new.append(sha_of(content))
        paths = [*map(documents.manifest_path, (0, 1)), "anchors/0000000000.json"]
        for path, document in zip(paths, [*self.manifests, self.anchor], strict=True):
            text = json.dumps(document)
            for before, after in zip(self._shas, new, strict=False):
                text = text.replace(before, after)
            chain.bucket.put(path, content := chain.sealed(path, msgspec.Raw(text.encode())))
            new.append(sha_of(content))
        return self.address


def overlapping_tiles(forgery):
    """As many bytes as the tensor has, each tile with the right digest."""
    boxes = forgery.boxes("up_proj.weight")
    boxes[1] = [[255, 511], [0, 512]]
    data = np.frombuffer(faults.stored_step(1)["up_proj.weight"], np.uint8)[255 * 512 : 511 * 512].copy()
    piece = documents.StoredTensor("up_proj.weight", (512, 512), "float8_e4m3fn", None, False).whole
    box = ((255, 511), (0, 512))
    tile = [box for _, own in forgery.cut for box in own].index(boxes[1], tile_number(forgery, "up_proj.weight"))
    base = forgery.entries[0]
    base["digest"][base["tile"] == tile] = digest.digests(table([(piece.narrowed(box), box, data.ctypes.data)]))[0]
    forgery.entries[1] = forgery.entries[1][forgery.entries[1]["tile"] != tile]
    forgery.manifests[1]["size"] = 0  # so that the sum of the digests does not tell


def tile_number(forgery, name):
    """Of its first."""
    return [own for own, boxes in forgery.cut for _ in boxes].index(name)


def a_tensor_of_a_terabyte(forgery):
    forgery.model["tensors"].append(["vast", [1 << 10, 1 << 30], "uint8", None, False])
    first = sum(len(boxes) for _, boxes in forgery.cut)
    forgery.cut.append(["vast", [[[row, row + 1], [0, 1 << 30]] for row in range(1 << 10)]])
    more = np.zeros(1 << 10, ENTRY)
    more["tile"], more["kind"], more["size"] = first + np.arange(1 << 10), documents.WHOLE, 1 << 30
    forgery.entries[1] = np.concatenate([forgery.entries[1], more])


def a_file_outside_the_folder(forgery):
    forgery.model["files"]["../escaped.json"] = forgery.manifests[0]["model"]


def a_file_in_the_place_of_the_weights(forgery):
    forgery.model["files"]["model.safetensors"] = forgery.manifests[0]["model"]


def a_tensor_without_tiles(forgery):
    tile = tile_number(forgery, "steps")
    forgery.boxes("steps").clear()
    forgery.entries = [entries[entries["tile"] != tile] for entries in forgery.entries]
    for entries in forgery.entries:
        entries["tile"] -= entries["tile"] > tile


def a_tensor_twice(forgery):
    forgery.model["tensors"].append(forgery.tensor("gain"))


def a_shape_past_64_bits(forgery):
    forgery.tensor("gain")[1] = [1 << 62, 1 << 62]


def a_box_outside_its_tensor(forgery):
    forgery.boxes("gain")[0] = [[128, 384]]


def an_offset_past_its_pack(forgery):
    forgery.entries[1]["offset"] = (1 << 32) - 1


def an_anchor_that_starts_far_out(forgery):
    forgery.anchor["files"][0][0] = limits.MAX_COUNT


def a_change_that_is_left_out(forgery):
    forgery.entries[1] = forgery.entries[1][1:]


def endless_shares(forgery):
    forgery.manifests[1]["shares"] *= 50


FORGERIES = [
    overlapping_tiles,
    a_file_outside_the_folder,
    a_file_in_the_place_of_the_weights,
    a_tensor_without_tiles,
    a_tensor_twice,
    a_shape_past_64_bits,
    a_box_outside_its_tensor,
    an_offset_past_its_pack,
    an_anchor_that_starts_far_out,
    a_change_that_is_left_out,
    endless_shares,
]


def test_a_store_that_is_sealed_again_unchanged_is_read(originals, tmp_path):
    address = Forgery(originals(None), tmp_path / "run").seal()
    assert (try_export(address, 2), try_join(address)) == (None, None)


@pytest.mark.parametrize("forge", FORGERIES)
def test_a_well_sealed_document_that_makes_no_sense_is_refused(forge, originals, tmp_path):
    forge(forgery := Forgery(originals(None), tmp_path / "run"))
    address = forgery.seal()
    assert within_bounds(try_export, address, 2)
    assert within_bounds(try_join, address)


def test_a_tensor_that_no_memory_holds_is_refused(originals, tmp_path):
    a_tensor_of_a_terabyte(forgery := Forgery(originals(None), tmp_path / "run"))
    assert re.search("no memory for|is cut short", try_export(forgery.seal(), 2))  # as the kernel overcommits or not
    assert "only the store has vast" in within_bounds(try_join, forgery.address)


def test_a_manifest_that_claims_an_endless_chain_is_refused(run, originals):
    copy_to(run, originals(None))
    chain, number = faults.chain_of(run), 9_999_999_999
    chain.write(documents.manifest_path(number), msgspec.structs.replace(chain.record(3).manifest, number=number))
    assert "0000000004.json is missing" in within_bounds(try_export, run, 4)
    assert "0000000004.json is missing" in within_bounds(try_join, run)
    with pytest.raises(ckptsync.SyncError, match="has no number left"):
        write(run, 5)


NUMBERS = [0, 1, 2, 3, 127, 128, 129, 511, 513, 1 << 16, (1 << 31) - 1, 1 << 32, 1 << 40, (1 << 63) - 1, 1 << 64, -1]
ODDITIES = [None, True, 0.5, "", "\x1b[2J", "../x.json", "gain", "float64", "bool", "x" * 2000, "0" * 64, [], {}, [[]]]


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places_in(inner)


def change_something(forgery, chance):
    if chance.random() < 0.3:
        entries, field = chance.choice(forgery.entries), chance.choice(ENTRY.names)
        row, most = chance.randrange(len(entries)), np.iinfo(ENTRY[field].base).max
        entries[field][row] = chance.choice([*entries[field], *(n & most for n in NUMBERS)])
        return
    document = chance.choice([forgery.model, forgery.cut, forgery.anchor, *forgery.manifests])
    parent, key = chance.choice(list(places_in(document)))
    match chance.randrange(5):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent.insert(chance.randrange(len(parent) + 1), parent[key])
        case 2:
            parent[key] = json.loads(json.dumps(chance.choice(ODDITIES)))
        case _:
            parent[key] = chance.choice(NUMBERS)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 600), marks=LONG)])
def test_any_well_sealed_change_is_refused_or_does_no_harm(seeds, originals, tmp_path):
    refused = 0
    for seed in seeds:
        print("seed", seed)
        change_something(forgery := Forgery(originals(None), tmp_path / "run"), random.Random(seed))
        address = forgery.seal()
        refused += bool(within_bounds(try_export, address, None, holds=2))
        within_bounds(try_join, address, holds=2)
        assert len(faults.versions(address)) == 2
    assert len(seeds) / 2 < refused < len(seeds)


@pytest.mark.parametrize("path", [documents.MARKER, documents.manifest_path(3), "blob"])
def test_an_object_in_a_later_format_asks_for_a_later_ckptsync(run, originals, path):
    copy_to(run, originals(None))
    chain = faults.chain_of(run)
    if path == "blob":
        later = documents.MAGIC + b"\x02anything"
        chain.bucket.put(f"blobs/{sha_of(later)}", later)
        chain.write(documents.manifest_path(3), msgspec.structs.replace(chain.record(3).manifest, model=sha_of(later)))
    else:
        chain.bucket.put(path, b'{"format": 2, "anything": []}')
        with pytest.raises(ckptsync.SyncError, match="in stored format 2"):
            open_publisher(run)
    for refusal in (try_export(run, 4), try_join(run)):
        assert "in stored format 2, and this ckptsync reads format 1. Install a later ckptsync." in refusal


# Tokens

# What may be added to some words of any page without changing a digest.
CANCELLING = {4: 27392, 713: 27392, 369: -27392, 459: -27392, 20: 66139, 162: 66139, 395: -66139, 645: -66139}
CANCELLING |= {431: 11034, 533: 11034, 651: -11034, 986: -11034}


@pytest.mark.parametrize("token", [None, TOKEN])
def test_forged_bytes_with_the_right_additive_digest_pass_only_where_there_is_no_token(run, originals, token):
    copy_to(run, originals(token))
    Bucket(run).delete([documents.manifest_path(number) for number in (3, 2, 1)])
    content = bytearray(faults.read(run, path := "anchors/0000000000/model.safetensors"))
    start = content.index(faults.stored_step(1)["up_proj.weight"])
    words = np.frombuffer(content, "<u4", 1024, start)
    words[list(CANCELLING)] += np.array(list(CANCELLING.values())).astype("<u4")
    Bucket(run).put(path, bytes(content))
    if token:
        assert f"{path} is damaged" in try_export(run, 1, token)
        assert f"{path} is damaged" in try_join(run, token)
    else:
        assert faults.differing(faults.exported(run, 1), faults.stored_step(1)) == ["up_proj.weight"]


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (TOKEN, TOKEN[::-1], "was written with another token"),
        (TOKEN, None, "was written with a token. Give this side the same"),
        (None, TOKEN, "was written without a token, and this side has one"),
    ],
)
@pytest.mark.parametrize("has_marker", [True, False])
def test_a_wrong_or_missing_token_is_refused_by_writers_and_readers(run, originals, theirs, ours, message, has_marker):
    copy_to(run, originals(theirs))
    if has_marker:
        assert message in try_export(run, 4, ours)
        assert message in try_join(run, ours)
    else:
        Bucket(run).delete([documents.MARKER])
    before = faults.objects(run)
    with pytest.raises(ckptsync.SyncError, match=message):
        open_publisher(run, token=ours, retain=1)
    assert faults.objects(run) == before


def test_insecure_lets_a_reader_do_without_the_token_but_no_writer(run, originals, monkeypatch):
    copy_to(run, originals(TOKEN))
    monkeypatch.setenv("CKPTSYNC_INSECURE", "1")
    faults.assert_exports(run, 4)
    with pytest.raises(ckptsync.SyncError, match="was written with a token"):
        open_publisher(run)


def test_with_a_token_an_unsigned_version_is_not_served_and_the_writer_steps_over_it(run, originals):
    copy_to(run, originals(TOKEN))
    forged = msgspec.structs.replace(faults.chain_of(run, TOKEN).record(0).manifest, number=4, base=4, label=5)
    faults.chain_of(run).write(documents.manifest_path(4), forged)
    assert "was written without a token" in try_export(run, None, TOKEN, holds=4)
    faults.assert_joiner_gets(run, 4, token=TOKEN)
    write(run, 6, token=TOKEN)
    faults.assert_joiner_gets(run, 6, token=TOKEN)
    assert not any(TOKEN.encode() in content for content in contents_of(Bucket(run).folder).values())
