"""`report.html` at the end of a run. The tests of crashes, hangs and two nodes look at it too."""

import signal

from harness import DDPTOP


def test_each_attempt_replaces_it_even_when_a_signal_ends_the_job(sandbox):
    assert sandbox.ddptop("run", "--job", "job", "--", "true").returncode == 0
    assert "No rank was seen" in sandbox.page()
    assert sandbox.ddptop("run", "--job", "job", "--", "sh", "-c", "sleep 1; kill -9 $$").returncode == -signal.SIGKILL
    assert "ended by a signal (Killed), attempt 1" in sandbox.page()
    assert sorted(each.name for each in sandbox.recording().iterdir()) == ["attempt-0", "attempt-1", "report.html"]


def test_a_file_of_the_users_own_stays(sandbox):
    (out := sandbox.folder / "out").mkdir()
    (out / "report.html").write_text("mine")
    done = sandbox.ddptop("run", "--out", out, "--", "sh", "-c", "exit 3")
    assert (done.returncode, sandbox.page(out)) == (3, "mine")
    assert "report.html was not written" in done.stderr and "is not ddptop's" in done.stderr


def test_no_room_for_it_changes_no_status_and_leaves_no_part_of_it(sandbox):
    done = sandbox.call(["prlimit", "--fsize=40000", *DDPTOP, "run", "--job", "job", "--", "sh", "-c", "exit 3"])
    assert (done.returncode, "report.html was not written: File too large" in done.stderr) == (3, True)
    assert not list(sandbox.recording().glob("report*"))
