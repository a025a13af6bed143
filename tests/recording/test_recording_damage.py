import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_recordings import NO_CAP, PATIENCE_S, at, feed, files, record, state, ticks

from ddptop.recording import segment
from ddptop.recording.reader import Recording
from ddptop.recording.writer import Writer

SECONDS = 400
TICKS = ticks(range(SECONDS))
SUMMARIES = range(29, SECONDS, 30)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """One repacked segment and one still live."""
    folder = tmp_path_factory.mktemp("whole")
    writer = Writer(folder, "a", NO_CAP)
    feed(writer, range(SECONDS))
    yield folder
    writer.close(PATIENCE_S)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.randoms(use_true_random=True), st.sampled_from(["flip", "overwrite", "remove", "truncate"]))
def test_damage_anywhere_costs_only_the_chunks_it_touches(whole, rng, harm):
    path = rng.choice(sorted(files(whole), key=lambda path: path.suffix))
    original, pieces = path.read_bytes(), list(segment.pieces(path))
    start = rng.randrange(rng.choice([min(200, len(original)), len(original)]))
    end = {"flip": start + 1, "truncate": len(original)}.get(harm) or start + rng.randrange(1, 3000)
    filler = bytes(byte ^ rng.randrange(1, 256) for byte in original[start:end])
    touched = [piece.chunk for piece in pieces if piece.start < end and start < piece.end]

    def spared(kind, at_us):
        return not any(c.kind == kind and c.first_us <= at_us <= c.last_us for c in touched)

    path.write_bytes(original[:start] + (filler if harm in ("flip", "overwrite") else b"") + original[end:])
    os.utime(path, (0, 0))
    try:
        recording = Recording(whole)
        assert (recording.job_id, recording.nodes(0)) == ("job", ["a"])
        left = [tick for tick in TICKS if spared(segment.TICKS, tick.at_us)]
        assert list(recording.ticks(0, "a", 0)) == left
        assert recording.bounds(0, "a")[1] == left[-1].at_us
        states = [(at(s), state(s)) for s in SUMMARIES if spared(segment.STATE, at(s))]
        for second in (100, SECONDS):
            expected = max((found for found in states if found[0] <= at(second)), default=None)
            assert recording.summary(0, "a", at(second)) == expected
        incidents = [(at(s), b"incident %d" % s) for s in SUMMARIES[::3] if spared(segment.INCIDENTS, at(s))]
        assert recording.incidents(0, "a") == incidents
        # An appended file that loses whole chunks looks as if they had never been written.
        seamless = harm in ("remove", "truncate") and start in [piece.start for piece in pieces]
        assert seamless or [path.name in notice for notice in recording.notices] == [True]
    finally:
        path.write_bytes(original)


def test_a_half_written_chunk_is_damage_only_once_the_file_has_stopped_growing(tmp_path):
    writer = Writer(tmp_path, "a", NO_CAP)
    feed(writer, range(3))
    [path] = files(tmp_path)
    data = path.read_bytes()
    recording = Recording(tmp_path)
    for size in range(len(data)):
        path.write_bytes(data[:size])
        seen = list(recording.ticks(0, "a", 0))
        assert seen == TICKS[: len(seen)] and recording.notices == []
    os.utime(path, (0, 0))
    assert list(recording.ticks(0, "a", 0)) == TICKS[:2]
    assert "cut short" in recording.notices[0]
    writer.close(PATIENCE_S)


def test_a_repacked_segment_cut_between_chunks_is_noticed(tmp_path):
    record(tmp_path, range(60))
    [path] = files(tmp_path, ".ticks")
    os.truncate(path, list(segment.pieces(path))[-1].start)
    recording = Recording(tmp_path)
    assert list(recording.ticks(0, "a", 0)) == TICKS[:30]
    assert "cut short" in recording.notices[0]


def test_a_huge_run_of_zeros_is_crossed_in_little_memory(tmp_path):
    record(tmp_path, range(20))
    [path] = files(tmp_path)
    data = path.read_bytes()
    with path.open("wb") as file:
        file.seek(64 << 20)
        file.write(data)
    tracemalloc.start()
    try:
        assert list(Recording(tmp_path).ticks(0, "a", 0)) == TICKS[:20]
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_things_that_only_bear_a_segments_name_are_skipped(tmp_path):
    record(tmp_path, range(20))
    place = files(tmp_path)[0].parent
    os.mkfifo(place / f"{at(30)}-0-00000000.live")
    (place / f"{at(31)}-0-00000001.live").mkdir()
    (place / f"{at(32)}-0-00000002.live").symlink_to("nowhere")
    recording = Recording(tmp_path)
    assert list(recording.ticks(0, "a", 0)) == TICKS[:20]
    assert len(recording.notices) == 3
