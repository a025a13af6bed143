import dataclasses
import itertools

import pytest
from generated_job import GeneratedNode
from small_recordings import NO_CAP, PATIENCE_S, at, feed, files, read, record, state, tick, ticks

from ddptop.recording import segment
from ddptop.recording.codec import unpack
from ddptop.recording.reader import Recording, is_recording
from ddptop.recording.writer import Writer
from ddptop.wire.errors import UserError
from ddptop.wire.samples import Tick


def test_everything_written_is_read_from_any_moment(tmp_path):
    record(tmp_path, range(700))
    recording = Recording(tmp_path)
    assert (recording.job_id, recording.attempts(), recording.nodes(0)) == ("job", [0], ["a"])
    assert recording.bounds(0, "a") == (at(0), at(699))
    for second in (698, -1, 300, 299, 298, 0, 615, 699):
        assert list(recording.ticks(0, "a", at(second))) == ticks(range(second + 1, 700))
    assert recording.summary(0, "a", at(28)) is None
    assert recording.summary(0, "a", at(59)) == recording.summary(0, "a", at(88)) == (at(59), state(59))
    assert recording.incidents(0, "a") == [(at(s), b"incident %d" % s) for s in range(29, 700, 90)]
    assert recording.bounds(0, "other") is None
    assert recording.notices == []


def test_repacked_chunks_begin_with_the_facts(tmp_path):
    record(tmp_path, range(400))
    assert not files(tmp_path, ".live") and len(files(tmp_path, ".ticks")) == 2
    for path in files(tmp_path, ".ticks"):
        for chunk in segment.chunks(path, segment.TICKS):
            assert unpack(chunk.payload, list[Tick])[0].job


def test_a_day_of_eight_ranks_fits_85_mb(tmp_path):
    writer = Writer(tmp_path, "node1", NO_CAP)
    for busy in GeneratedNode().ticks(120):
        writer.write(busy)
    writer.close(PATIENCE_S)
    assert 0 < sum(path.stat().st_size for path in files(tmp_path, ".ticks")) * 720 < 85e6


def test_nodes_attempts_and_restarted_writers_share_a_folder(tmp_path):
    odd = "../b [x]\x1b"
    first, other = Writer(tmp_path, "a", NO_CAP), Writer(tmp_path, odd, NO_CAP)
    feed(first, range(40))
    other.write(tick(0, odd))
    second = Writer(tmp_path, "a", NO_CAP)
    feed(second, range(40, 50))
    feed(second, range(50, 60), attempt=1)
    for writer in (first, second, other):
        writer.close(PATIENCE_S)
    recording = Recording(tmp_path)
    assert (recording.attempts(), recording.nodes(0), recording.nodes(1)) == ([0, 1], [odd, "a"], ["a"])
    assert read(tmp_path) == ticks(range(50))
    assert recording.bounds(1, "a") == (at(50), at(59))
    assert recording.summary(0, "a", at(99))[0] == at(29)


def test_a_follower_sees_each_tick_once_through_repacks(tmp_path):
    writer = Writer(tmp_path, "a", NO_CAP)
    feed(writer, [0])
    recording, seen = Recording(tmp_path), ticks([0])
    for second in range(1, 700):
        writer.write(tick(second))  # not flushed, so that reads race with the writer's thread
        seen += recording.ticks(0, "a", seen[-1].at_us)
    writer.close(PATIENCE_S)
    seen += recording.ticks(0, "a", seen[-1].at_us)
    assert seen == ticks(range(700))
    assert recording.notices == []


def test_a_reader_part_way_through_outlives_its_files(tmp_path):
    writer = Writer(tmp_path, "a", NO_CAP)
    feed(writer, range(310))
    recording = Recording(tmp_path)
    reading = recording.ticks(0, "a", 0)
    seen = list(itertools.islice(reading, 5))
    feed(writer, range(310, 320))
    writer.close(PATIENCE_S)
    assert recording.bounds(0, "a") == (at(0), at(319))
    assert seen + list(reading) == ticks(range(320))
    assert recording.notices == []


def test_a_clock_set_back_loses_no_tick(tmp_path):
    writer = Writer(tmp_path, "a", NO_CAP)
    for second in (10, 5, 6):
        writer.write(tick(second))
    writer.write_summary(0, at(6), b"state", b"")
    writer.close(PATIENCE_S)
    assert read(tmp_path) == [dataclasses.replace(tick(s), at_us=at(10) + n) for n, s in enumerate((10, 5, 6))]
    assert Recording(tmp_path).summary(0, "a", at(11)) == (at(10) + 2, b"state")


def test_what_is_no_recording_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "missing"):
        assert not is_recording(path)
        with pytest.raises(UserError, match="--out"):
            Recording(path)


def test_a_newer_minor_version_is_read_and_a_newer_major_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(segment, "MINOR", 7)
        record(tmp_path / "minor", range(3))
        patch.setattr(segment, "MAJOR", 3)
        writer = Writer(tmp_path / "major", "a", NO_CAP)
        feed(writer, range(3))
        writer.close(PATIENCE_S)
    with files(tmp_path / "minor")[0].open("ab") as file:
        file.write(segment.Chunk(b"?", 0, 0, b"a kind from the future").framed())
    assert read(tmp_path / "minor") == ticks(range(3))
    with pytest.raises(UserError, match=r"format 3\.7.*upgrade"):
        Recording(tmp_path / "major")
