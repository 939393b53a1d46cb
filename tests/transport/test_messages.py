import pytest

import ckptsync
from ckptsync.formats.block_fp8 import BlockFp8
from ckptsync.formats.scheme import Scheme
from ckptsync.transport.messages import MAGIC, Begin, WorkerHello, pack, unpack
from ckptsync.weights.layout import Layout
from ckptsync.weights.slice import Slice


def weight(box):
    return Slice("w", (300, 256), box, "float8_e4m3fn", short_format=BlockFp8.of("w", Scheme()))


def test_a_hello_survives_the_wire():
    layout = Layout(weight(((128, 300), (0, 256))).stored, {"tied": "w"}, ("x",))
    hello = WorkerHello("replica", 1, layout)
    assert unpack([pack(hello)]) == (hello, [])
    assert layout.slices[1].box == ((1, 3), (0, 2))


def test_protocol_5_keeps_its_bytes():
    assert pack(Begin(7, 3, ("ab",))) == b"CKS\x05\x94\xa5Begin\x07\x03\x91\xa2ab"


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (b"GET /", "does not speak"),
        (MAGIC + b"\x02", "protocol 2 and this side 5"),
        (MAGIC + b"\x63", "protocol 99 and this side 5"),
        (MAGIC + b"\x05\xc1", "malformed"),
    ],
)
def test_a_foreign_message_is_refused_with_its_cause(head, message):
    with pytest.raises(ckptsync.SyncError, match=message):
        unpack([head])


def test_a_slice_cannot_cut_a_block_or_come_without_its_scales():
    with pytest.raises(ValueError, match="cuts a block"):
        Layout(weight(((0, 192), (0, 256))).stored)
    with pytest.raises(ValueError, match="without the scales"):
        Layout((weight(((0, 128), (0, 256))), *weight(((128, 256), (0, 256))).stored))
