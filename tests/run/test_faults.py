"""Whatever happens to ddptop, the job finishes with its own weights and exit code, and ddptop says what it lost."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import DDPTOP, JOBS, PATIENCE_S, python, until

from ddptop.node import protocol
from ddptop.wire.runtime import ASK_SUFFIX, socket_address

EXIT_CODE = 3
JOB = python(JOBS / "patient.py", EXIT_CODE)
NOBODY = 65534
as_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can mount a file system or become another user")


@pytest.fixture(scope="module")
def bare_output(module_sandbox):
    (module_sandbox.folder / "finish").touch()
    done = module_sandbox.call(JOB)
    assert done.returncode == EXIT_CODE and "weights" in done.stdout
    return done.stdout


@pytest.fixture
def finish(sandbox, bare_output):
    def finish(run):
        (sandbox.folder / "finish").touch()
        assert run.wait(PATIENCE_S) == EXIT_CODE
        assert sandbox.read("job.out") == bare_output
        assert "Traceback" not in sandbox.read("job.err")
        until(lambda: not sandbox.processes(), "every process to end")
        return sandbox.read("job.err")

    return finish


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", folder]).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def training(sandbox, **options):
    run = sandbox.start(JOB, **options)
    until(lambda: "training" in sandbox.read("job.out"), "the job to train")
    return run


def steps(report):
    return min((rank["steps"] for rank in report["ranks"]), default=0)


def assert_view_moves(sandbox):
    before = steps(sandbox.report("job"))
    sandbox.report_when(lambda report: steps(report) > before, what="more steps")


def connect(sandbox):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE_S)
    with socket_address(str(next(sandbox.runtime.iterdir()))) as address:
        connection.connect(address)
    return connection


def test_ranks_that_swap_their_guessed_numbers_begin_no_attempt(sandbox):
    script = (
        "import os, time, torch, torch.distributed as dist\n"
        "def main(index):\n"
        "    while index and not os.path.exists('go'): time.sleep(0.05)\n"
        "    dist.init_process_group('gloo', 'file://' + os.path.abspath('store'), rank=1 - index, world_size=2)\n"
        "    for relu in [torch.nn.ReLU()] * 3: relu(torch.ones(1)), dist.barrier()\n"
        "torch.multiprocessing.start_processes(main, (), 2, start_method='fork')\n"
    )
    run = sandbox.start(python("-c", script))
    sandbox.report_when(lambda report: report["ranks"])
    (sandbox.folder / "go").touch()
    assert run.wait(PATIENCE_S) == 0
    report = sandbox.report(sandbox.recording())
    assert (report["job"]["attempt"], [rank["steps"] for rank in report["ranks"]]) == (0, [3, 3])


@pytest.mark.parametrize("numbers", ["store', rank=1, world_size=2", "store?rank=1&world_size=2'"])
def test_a_rank_has_its_own_number_from_the_first_tick_however_slowly_the_probe_starts(sandbox, numbers):
    script = (
        "import os, sys, time, torch.distributed as dist\n"
        "def hold(event, args):\n"
        f"    while event == 'open' and str(args[0]).endswith('{ASK_SUFFIX}') and not os.path.exists('go'):\n"
        "        os.mkdir('held') if not os.path.exists('held') else time.sleep(0.05)\n"
        "sys.addaudithook(hold)\n"
        f"dist.init_process_group('gloo', 'file://' + os.getcwd() + '/{numbers})\n"
    )
    sandbox.start(python("-c", script))
    report = sandbox.report_when(lambda report: report["ranks"])
    assert ([rank["rank"] for rank in report["ranks"]], report["job"]["world_size"]) == ([1], 2)
    assert (sandbox.folder / "held").exists()


def test_the_collector_is_killed_then_stopped(sandbox, finish):
    run = training(sandbox)
    assert_view_moves(sandbox)
    first = sandbox.collector()
    first.kill()
    until(lambda: sandbox.collector().pid != first.pid, "`run` to start another collector")
    assert_view_moves(sandbox)
    sandbox.collector().suspend()
    assert "failed with exit code 3, 2 ranks" in finish(run)
    assert sandbox.report(sandbox.recording())["job"]["exit_code"] == EXIT_CODE
    assert list(sandbox.runtime.iterdir()) == []


def test_the_launcher_is_stopped_then_killed(sandbox, bare_output):
    run = training(sandbox)
    run.send_signal(signal.SIGSTOP)
    assert_view_moves(sandbox)
    run.kill()
    run.wait()
    sandbox.collector().kill()
    assert_view_moves(sandbox)  # `report` starts a collector of its own
    (sandbox.folder / "finish").touch()
    until(lambda: not sandbox.processes(), "every process to end")
    assert sandbox.read("job.out") == bare_output
    job = sandbox.report(sandbox.recording())["job"]
    assert (job["state"], job["exit_code"]) == ("unknown", None)  # only its parent could have known
    assert "ended, 2 ranks" in sandbox.page()
    assert list(sandbox.runtime.iterdir()) == []


def test_viewers_that_stop_reading_vanish_or_talk_nonsense(sandbox, finish):
    run = training(sandbox)
    collector = sandbox.collector()
    hello = protocol.greeting() + protocol.frame(protocol.Hello(detailed=True))
    with connect(sandbox) as deaf:
        deaf.sendall(hello + protocol.frame(protocol.Request("unheard-of")) * 2000)
        with connect(sandbox) as vanishing:
            vanishing.sendall(hello[:-1])
        nonsense = (
            b"GET / HTTP/1.1\r\n\r\n",
            protocol.greeting()[:-2] + b"\xff\x7f",
            protocol.greeting() + b"\xff\xff\xff\xff",
            hello + b"\x03\x00\x00\x00\xc1\xc1\xc1",
            hello + protocol.frame({"op": ["stacks"]}),
        )
        for data in nonsense:
            with connect(sandbox) as connection, contextlib.suppress(ConnectionResetError):
                connection.sendall(data)
                while connection.recv(1 << 16):  # it ends only if the collector hangs up
                    pass
        assert_view_moves(sandbox)
    assert sandbox.collector() == collector
    finish(run)


def test_the_runtime_folder_and_the_recording_are_deleted(sandbox, finish):
    run = training(sandbox)
    assert_view_moves(sandbox)
    until(lambda: shutil.rmtree(sandbox.runtime, ignore_errors=True) or not sandbox.runtime.exists())
    shutil.rmtree(sandbox.recording(), ignore_errors=True)
    said = finish(run)
    assert "failed with exit code 3, 2 ranks" in said
    assert "The runtime folder is gone" in said


@as_root
def test_the_recordings_disk_fills_up(sandbox, small_disk, finish):
    run = training(sandbox, options=["--out", small_disk / "run"])
    fill(small_disk)
    sandbox.report_when(lambda report: any("No space left" in each for each in report["notices"]), what="the notice")
    assert_view_moves(sandbox)
    said = finish(run)
    assert "No space left" in said and "to see it again" not in said
    assert "could not be recorded" in said or "nothing to replay" in said


@as_root
def test_the_runtime_folder_is_full_before_the_ranks_start(sandbox, small_disk, finish):
    sandbox.runtime = small_disk
    sandbox.env["DDPTOP_RUNTIME_DIR"] = str(small_disk)
    run = sandbox.start(["sh", "-c", 'until [ -e go ]; do sleep 0.1; done; exec "$@"', "sh", *JOB])
    fill(small_disk)
    (sandbox.folder / "go").touch()
    assert "their event buffers could not be created (ENOSPC)" in " ".join(finish(run).split())


@as_root
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_job_runs_although_the_runtime_folder_is_unusable(sandbox, small_disk, fault):
    if fault == "full":
        fill(small_disk)
    else:
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    done = sandbox.ddptop("run", "--", "sh", "-c", "echo ran; exit 3", env={"DDPTOP_RUNTIME_DIR": str(small_disk)})
    assert (done.returncode, done.stdout) == (3, "ran\n")
    assert "without ddptop" in done.stderr and "DDPTOP_RUNTIME_DIR" in done.stderr
    assert "Traceback" not in done.stderr


def test_nothing_is_written_to_the_home_folder(sandbox):
    env = {"HOME": "/proc/no-home", "XDG_CACHE_HOME": "", "XDG_CONFIG_HOME": ""}
    assert sandbox.ddptop("run", "--job", "job", "--", "true", env=env).returncode == 0
    assert "FINISHED" in sandbox.ddptop("replay", "job", env=env).stdout


def test_a_rank_is_killed(sandbox):
    run = training(sandbox)
    report = sandbox.report_when(steps)
    psutil.Process(report["ranks"][1]["pid"]).kill()
    assert run.wait(PATIENCE_S) == 1  # as mp.spawn ends when it loses a rank
    last = sandbox.report(sandbox.recording())
    assert last["job"]["state"] == "failed" and steps(last) >= steps(report)
    assert list(sandbox.runtime.iterdir()) == []


@as_root
def test_another_user_can_neither_read_a_job_nor_plant_its_folder(sandbox):
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o1777)
        sandbox.runtime = Path(shared, "ours")
        sandbox.env["DDPTOP_RUNTIME_DIR"] = str(sandbox.runtime)
        sandbox.start(["sleep", "600"])
        for path in (sandbox.runtime, *sandbox.runtime.rglob("*")):
            test = "-x" if path.is_dir() else "-e"
            assert subprocess.run(["test", test, path], user=NOBODY, group=NOBODY, extra_groups=[]).returncode == 1

        planted, link = Path(shared, "planted"), Path(shared, "link")
        subprocess.run(["mkdir", "-m", "777", planted], user=NOBODY, check=True)
        subprocess.run(["ln", "-s", sandbox.runtime, link], user=NOBODY, check=True)
        for folder in (planted, link):
            listing = [sys.executable, "-c", "import os; print(os.environ.get('DDPTOP_JOB_DIR'))"]
            done = sandbox.call([*DDPTOP, "run", "--", *listing], env={"DDPTOP_RUNTIME_DIR": str(folder)})
            assert (done.returncode, done.stdout) == (0, "None\n")
            assert "another user can write to it" in done.stderr
        assert list(planted.iterdir()) == []
        sandbox.close()
