import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from small_recordings import NO_CAP, PATIENCE_S, at, feed, files, read, tick, ticks, wait_until

from ddptop.recording import writer as writer_module
from ddptop.recording.folder import claim
from ddptop.recording.reader import Recording, is_recording
from ddptop.recording.writer import Writer
from ddptop.wire.errors import UserError

WRITE_THEN_WAIT = """
import pathlib, sys
from small_recordings import NO_CAP, Writer, ticks
writer = Writer(pathlib.Path(sys.argv[1]), "a", NO_CAP)
for tick in ticks(range(305)):
    writer.write(tick)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(writer_module, "RETRY_S", 0.005)


def test_kill_9_loses_nothing_that_was_written_and_frees_the_folder(tmp_path):
    command = [sys.executable, "-c", WRITE_THEN_WAIT, str(tmp_path)]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdin=subprocess.PIPE) as child:
        try:
            # The writer neither flushes nor closes, and may be killed in the middle of a repack.
            wait_until(lambda: is_recording(tmp_path) and len(read(tmp_path)) == 305)
            os.utime(files(tmp_path, ".live")[-1], (4e9, 4e9))
            with pytest.raises(UserError, match="still recording"):
                claim(tmp_path, "job", "a", True)
        finally:
            child.kill()
    assert read(tmp_path) == ticks(range(305))
    assert claim(tmp_path, "job", "a", True) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO])
def test_a_disk_that_fails_for_a_while_loses_nothing(tmp_path, monkeypatch, code):
    writer, real = Writer(tmp_path, "a", NO_CAP), os.pwrite
    feed(writer, range(5))

    def failing(fd, data, offset):
        real(fd, data[:40], offset)
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", failing)
        for second in range(5, 10):
            writer.write(tick(second))
        wait_until(lambda: writer.problem)
        assert os.strerror(code) in writer.problem and str(tmp_path) in writer.problem
        assert read(tmp_path) == ticks(range(5))
    feed(writer, range(10, 15))
    assert writer.problem is None
    recording = Recording(tmp_path)
    assert list(recording.ticks(0, "a", 0)) == ticks(range(15)) and recording.notices == []
    writer.close(PATIENCE_S)


def test_a_stalled_disk_costs_the_oldest_ticks_but_no_summary(tmp_path, monkeypatch):
    stalled, answers, real = threading.Event(), threading.Event(), os.pwrite

    def stalling(*arguments):
        stalled.set()
        answers.wait()
        return real(*arguments)

    monkeypatch.setattr(os, "pwrite", stalling)
    monkeypatch.setattr(writer_module, "MAX_QUEUED_BYTES", 20_000)
    monkeypatch.setattr(writer_module, "STALLED_S", -1)
    writer = Writer(tmp_path, "a", NO_CAP)
    try:
        writer.write(tick(0))
        assert stalled.wait(PATIENCE_S)
        writer.write_summary(0, at(0), b"state", b"incident")
        for second in range(1, 200):
            writer.write(tick(second))
        assert "does not answer" in writer.problem
    finally:
        answers.set()
    writer.close(PATIENCE_S)
    kept = read(tmp_path)
    assert kept == ticks([0, *range(201 - len(kept), 200)])
    assert f"lost {200 - len(kept)} of its samples" in writer.problem
    assert Recording(tmp_path).incidents(0, "a") == [(at(0), b"incident")]


def test_close_does_not_wait_for_a_stalled_disk(tmp_path, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(os, "pwrite", lambda _fd, data, _offset: answers.wait() and len(data))
    writer = Writer(tmp_path, "a", NO_CAP)
    writer.write(tick(0))
    writer.write(tick(1))
    writer.close(0.01)
    assert "lost" in writer.problem
    answers.set()
    writer.close(PATIENCE_S)


def test_a_deleted_folder_is_made_again(tmp_path):
    writer = Writer(tmp_path / "out", "a", NO_CAP)
    feed(writer, range(35))
    shutil.rmtree(tmp_path / "out")
    feed(writer, range(35, 70))
    writer.close(PATIENCE_S)
    assert "deleted" in writer.problem
    assert read(tmp_path / "out") == ticks(range(35, 70))
    assert Recording(tmp_path / "out").job_id == "job"


def test_a_folder_that_can_never_be_made_is_a_problem_and_no_exception(tmp_path):
    (tmp_path / "file").touch()
    writer = Writer(tmp_path / "file" / "out", "a", NO_CAP)
    writer.write(tick(0))
    writer.write_summary(0, at(0), b"state", b"")
    writer.close(PATIENCE_S)
    assert "lost 1 of its samples, 1 of its summaries" in writer.problem


def test_a_failed_repack_keeps_the_live_segment(tmp_path, monkeypatch):
    def full(_fd):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", full)
    writer = Writer(tmp_path, "a", NO_CAP)
    feed(writer, range(20))
    writer.close(PATIENCE_S)
    assert [path.suffix for path in files(tmp_path)] == [".live"]
    assert read(tmp_path) == ticks(range(20))
