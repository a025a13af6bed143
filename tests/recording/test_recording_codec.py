import contextlib
import lzma
import tracemalloc
import zlib

import pytest
from generated_job import GeneratedNode
from hypothesis import given, settings
from hypothesis import strategies as st

from ddptop.recording import codec
from ddptop.recording.codec import MAX_UNPACKED_BYTES, Damaged, pack, unpack
from ddptop.wire.errors import UserError
from ddptop.wire.samples import Frame, Stack, Tick


def test_a_full_tick_comes_back_equal():
    tick = next(GeneratedNode().ticks(1))
    assert unpack(pack(tick), Tick) == tick
    assert unpack(codec.compress_hard(codec.encode(tick)), Tick) == tick


def test_unknown_fields_are_skipped_and_wrong_types_refused():
    assert unpack(pack({"node": "a", "at_us": 1, "later": [1, {}]}), Tick) == Tick("a", 1)
    with pytest.raises(Damaged):
        unpack(pack({"node": "a", "at_us": "soon"}), Tick)


def test_text_that_is_not_utf8_costs_one_character():
    tick = Tick("a", 1, stacks=[Stack(0, [Frame("caf\udce9.py", 1, "f")])])
    assert unpack(pack(tick), Tick).stacks[0].frames[0].file == "caf?.py"


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40))
def test_any_bytes_decode_or_are_damaged(data):
    for packed in (data, zlib.compress(data), b"\xfd7zXZ\0" + data):
        with contextlib.suppress(Damaged):
            unpack(packed, list[Tick])


@pytest.mark.parametrize(
    "make",
    [
        lambda: zlib.compress(bytes(4 * MAX_UNPACKED_BYTES), 1),
        lambda: lzma.compress(bytes(4 * MAX_UNPACKED_BYTES), preset=0),
        lambda: zlib.compress(b"\xdd\x7f\xff\xff\xff"),  # an array that claims 2 billion items
        lambda: zlib.compress(b"\x91" * 200_000),
        lambda: pack([1, 2, 3])[:-1],
    ],
)
def test_oversized_values_are_refused_within_the_limit(make):
    data = make()
    tracemalloc.start()
    try:
        with pytest.raises(Damaged):
            unpack(data, list)
        assert tracemalloc.get_traced_memory()[1] < 3 * MAX_UNPACKED_BYTES
    finally:
        tracemalloc.stop()


def test_a_python_without_lzma_writes_zlib_and_says_why_it_cannot_read_xz(monkeypatch):
    xz = codec.compress_hard(codec.encode(1))
    monkeypatch.setattr(codec, "HAS_XZ", False)
    assert unpack(codec.compress_hard(codec.encode(1)), int) == 1
    with pytest.raises(UserError, match="lzma"):
        unpack(xz, int)
