import dataclasses
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_recordings import NO_CAP, PATIENCE_S, files, tick

from ddptop.recording.folder import claim, file_stem
from ddptop.recording.reader import Recording
from ddptop.recording.writer import Writer
from ddptop.wire.errors import UserError
from ddptop.wire.samples import End

JUST_NOW = -3600  # in the future, so that a slow machine cannot make it old


def age(folder, seconds):
    for path in files(folder):
        os.utime(path, (time.time() - seconds,) * 2)


def run(folder, node, end=None):
    attempt = claim(folder, "job", node, True)
    writer = Writer(folder, node, NO_CAP)
    writer.write(dataclasses.replace(tick(0, node, attempt), end=end))
    writer.close(PATIENCE_S)
    return attempt


def test_a_new_folder_is_made_and_unrelated_files_stay(tmp_path):
    assert claim(tmp_path / "deep" / "out", "job", "a", False) == 0
    assert Recording(tmp_path / "deep" / "out").job_id == "job"
    (tmp_path / "notes.txt").write_text("mine")
    assert claim(tmp_path, "job", "a", False) == 0
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"is a file.*--out"):
        claim(tmp_path / "file", "job", "a", False)
    with pytest.raises(UserError, match="--out"):
        claim(tmp_path / "file" / "below", "job", "a", False)


@pytest.mark.parametrize(("job_id", "rejoin"), [("other", True), ("other", False), ("job", False)])
def test_a_taken_folder_is_refused_untouched(tmp_path, job_id, rejoin):
    def everything():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    run(tmp_path, "a", End(0))
    before = everything()
    with pytest.raises(UserError, match=r"--out.*--job job"):
        claim(tmp_path, job_id, "a", rejoin)
    assert everything() == before


def test_a_live_node_is_refused_and_joined_by_others(tmp_path):
    run(tmp_path, "a")
    age(tmp_path, JUST_NOW)
    with pytest.raises(UserError, match="still recording"):
        claim(tmp_path, "job", "a", True)
    assert claim(tmp_path, "job", "b", True) == 0


@pytest.mark.parametrize("node", ["a", "b"])
@pytest.mark.parametrize(("end", "seconds"), [(End(1), JUST_NOW), (None, 30)])
def test_an_ended_or_silent_run_is_followed_by_a_new_attempt(tmp_path, node, end, seconds):
    run(tmp_path, "a", end)
    age(tmp_path, seconds)
    assert claim(tmp_path, "job", node, True) == 1
    assert Recording(tmp_path).attempts() == [0]


def test_a_node_joins_one_that_claimed_a_minute_ago_and_has_no_tick_yet(tmp_path):
    claim(tmp_path, "job", "a", True)
    age(tmp_path, 60)
    assert claim(tmp_path, "job", "b", True) == 0
    age(tmp_path, 600)
    assert claim(tmp_path, "job", "c", True) == 1


def test_nodes_that_start_together_agree(tmp_path):
    nodes = [f"node{number}" for number in range(8)]
    together = threading.Barrier(len(nodes))

    def start(node):
        together.wait()
        return claim(tmp_path, "job", node, True)

    with ThreadPoolExecutor(len(nodes)) as pool:
        for attempt in range(4):
            assert set(pool.map(start, nodes)) == {attempt}
            age(tmp_path, 600)


def test_stems_are_safe_and_none_begins_with_another():
    stems = [file_stem(n) for n in ("node1", "node10", "a/b", "a_b", "..", "", "-rf", "\udcff", "x" * 999)]
    assert all("/" not in stem and "." not in stem and stem.isascii() and len(stem) < 80 for stem in stems)
    assert sum(one.startswith(other) for one in stems for other in stems) == len(stems)
