"""Hosts of a test's own: each has a network namespace, a name and an sshd, and a bridge joins them to a login host."""

import getpass
import os
import shutil
import subprocess

import pytest
from harness import until

# Anyone but root needs a user namespace first, in which to make the others.
_AS_OWNER = [] if os.getuid() == 0 else ["--user", "--map-current-user", "--keep-caps"]


def address(number):
    return f"10.77.0.{number + 2}"


class Network:
    """It lasts as long as the sandbox's processes do, and no packet can leave it."""

    def __init__(self, sandbox, runtimes):
        """A host `nN` for each runtime folder."""
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (sshd and shutil.which("ssh") and shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin")):
            pytest.skip("OpenSSH or iproute2 is not installed")
        if subprocess.run(["unshare", *_AS_OWNER, "--net", "true"], check=False).returncode:
            pytest.skip("this machine allows no network namespaces")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # as its service would
        self._sandbox, self._pids = sandbox, {}
        self._hold(None, ["unshare", *_AS_OWNER, "--net", "--uts"])
        self._set_up(None, "ip link add name hub type bridge; ip addr add 10.77.0.1/24 dev hub; ip link set hub up")
        (folder := sandbox.folder / "ssh").mkdir()
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known").write_text(f"10.77.0.* {(folder / 'host.pub').read_text()}")
        hosts = "".join(f"Host n{number}\n  HostName {address(number)}\n" for number in range(len(runtimes)))
        (folder / "client").write_text(
            f"{hosts}Host *\n  User {getpass.getuser()}\n  IdentityFile {folder}/user\n  IdentitiesOnly yes\n"
            f"  IdentityAgent none\n  UserKnownHostsFile {folder}/known\n  GlobalKnownHostsFile /dev/null\n"
            "  KexAlgorithms curve25519-sha256\n"
        )
        self.ssh = f"ssh -F {folder}/client {{host}}"
        for number, runtime in enumerate(runtimes):
            self._hold(number, [*self.on(None), "unshare", "--net", "--uts"])
            pair = f"ip link add name to{number} type veth peer name eth0 netns {self._pids[number]}"
            self._set_up(None, f"{pair}; ip link set to{number} master hub up")
            self._set_up(number, f"hostname n{number}; ip addr add {address(number)}/24 dev eth0; ip link set eth0 up")
            (folder / f"n{number}").write_text(
                f"ListenAddress {address(number)}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
                "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nSetEnv "
                f"DDPTOP_RUNTIME_DIR={runtime}\n"
            )
            sandbox.spawn([*self.on(number), sshd, "-D", "-e", "-f", folder / f"n{number}"], f"sshd{number}")

    def on(self, host):
        """What goes before a command, to run it on that host, or with None on the login host."""
        as_owner = ["--user", "--preserve-credentials", "--keep-caps"] * bool(_AS_OWNER)
        return ["nsenter", "--target", str(self._pids[host]), *as_owner, "--net", "--uts"]

    def _hold(self, host, unshare):
        self._pids[host] = self._sandbox.spawn([*unshare, "sh", "-c", "echo in; exec sleep 3600"], f"host{host}").pid
        until(lambda: self._sandbox.read(f"host{host}.out"), "a namespace", every_s=0.005)

    def _set_up(self, host, commands):
        script = f"PATH=$PATH:/usr/sbin; ip link set lo up; {commands}"
        subprocess.run([*self.on(host), "sh", "-ec", script], check=True)
