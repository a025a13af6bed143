"""Mistakes get a message with the cause and the remedy, before any job starts."""

import json

import pytest

MARK = ("--", "touch", "started")


def refusal(sandbox, *arguments, **options):
    done = sandbox.ddptop(*arguments, **options)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    assert not (sandbox.folder / "started").exists()
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("run",), "no command to run"),
        (("run", "--", "no-such-program"), "'no-such-program' was not found"),
        (("run", "--", "train.py"), "ddptop run -- python train.py"),
        (("run", "--out", "/proc/runs", *MARK), "cannot record into /proc/runs"),
        (("run", "--out", "/dev/null", *MARK), "cannot record into /dev/null"),
        (("run", "--job", "../up", *MARK), "cannot name a folder"),
        (("run", "--max-size", "lots", *MARK), "such as 500M"),
        (("attach",), "ddptop run -- COMMAND"),
        (("report", "nothing"), "no job matches 'nothing'"),
        (("report", "--fail-on", "bad"), "invalid choice"),
        (("replay", "nowhere"), "nowhere does not exist"),
        (("profile", "--ranks", "x"), "such as 0,4-7"),
        (("demo", "nonsense"), "Choose one of: stalls"),
    ],
)
def test_refusals(sandbox, arguments, said):
    assert said in refusal(sandbox, *arguments)
    assert not (sandbox.folder / "ddptop-runs").exists()


def test_another_jobs_recording_is_left_as_it_is(sandbox):
    def content():
        return {path: path.read_bytes() for path in (sandbox.folder / "out").rglob("*") if path.is_file()}

    assert sandbox.ddptop("run", "--job", "first", "--out", "out", "--", "true").returncode == 0
    before = content()
    assert "already holds the recording of job first" in refusal(sandbox, "run", "--out", "out", *MARK)
    assert content() == before != {}
    assert sandbox.ddptop("run", "--job", "first", "--out", "out", "--", "false").returncode == 1
    job = sandbox.report("out")["job"]
    assert (job["attempt"], job["exit_code"]) == (1, 1)


def test_two_jobs_at_once_are_told_apart(sandbox):
    alpha = sandbox.start(["sleep", "600"], "exp-alpha")
    sandbox.start(["sleep", "601"], "exp-beta", env={"SLURM_JOB_ID": "4711"})
    for wanted, cause in (((), "several jobs are running"), (("exp",), "matches several"), (("x",), "no job matches")):
        said = refusal(sandbox, "attach", *wanted)
        assert cause in said and "exp-alpha" in said and "exp-beta" in said
    assert [job["id"] for job in json.loads(sandbox.ddptop("ls", "--json").stdout)] == ["exp-alpha", "exp-beta"]
    names = {"exp-a": "exp-alpha", alpha.pid: "exp-alpha", "4711": "exp-beta"}
    assert {wanted: sandbox.report(wanted)["job"]["id"] for wanted in names} == names
