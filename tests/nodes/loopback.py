"""Two nodes on this machine: each has a runtime folder of its own, and one sshd on loopback stands for both."""

import getpass
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import importing_from, until
from jobs import free_port

JOB = Path(__file__).parent / "steered_job.py"
_WRONG_CLOCK = """
import time
import gloo_exit
real_ns = time.time_ns
time.time_ns = lambda: real_ns() + {seconds} * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


def node_command(node_rank, port):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--node-rank", node_rank]
    return [*launcher, "--master-addr", "127.0.0.1", "--master-port", port, JOB]


def wrong_clock(folder, seconds):
    """The environment of a node whose wall clock is off."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_WRONG_CLOCK.format(seconds=seconds))
    return importing_from(folder)


class Sshd:
    def __init__(self, sandbox, runtimes):
        """`runtimes` gives each host name its runtime folder."""
        self._program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (self._program and shutil.which("ssh")):
            pytest.skip("OpenSSH's server and client are not installed")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # as its service would
        self._sandbox, self._port = sandbox, free_port()
        self.folder = folder = sandbox.folder / "ssh"
        folder.mkdir()
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known").write_text(f"[127.0.0.1]:{self._port} {(folder / 'host.pub').read_text()}")
        (folder / "server").write_text(
            f"ListenAddress 127.0.0.1:{self._port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nAcceptEnv DDPTOP_RUNTIME_DIR\n"
        )
        hosts = "".join(f"Host {host}\n  SetEnv DDPTOP_RUNTIME_DIR={path}\n" for host, path in runtimes.items())
        (folder / "client").write_text(
            f"{hosts}Host *\n  HostName 127.0.0.1\n  Port {self._port}\n  User {getpass.getuser()}\n"
            f"  IdentityFile {folder}/user\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            f"  UserKnownHostsFile {folder}/known\n  GlobalKnownHostsFile /dev/null\n"
        )
        # Under the name `ssh` first on PATH, it serves ddptop's default command too.
        self.ssh = folder / "ssh"
        self.ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/client "$@"\n')
        self.ssh.chmod(0o755)
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        self.process = sandbox.spawn([self._program, "-D", "-e", "-f", folder / "server"], "sshd")
        until(lambda: "Server listening" in sandbox.read("sshd.err") or self.process.poll() is not None, "sshd")
        assert self.process.poll() is None, sandbox.read("sshd.err")
