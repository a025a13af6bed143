"""`--notify`: runs the user's command for each new finding, once for the whole job."""

import html
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from ..findings.diagnose import Diagnosis
from ..findings.finding import LOCAL_CODES, Finding
from ..node.jobs import Job
from ..present import report_json
from ..present.summary import one_line
from ..wire.debug import ignoring
from ..wire.masking import learn, mask
from ..wire.text import output_line
from .terminal import say

_LIMIT_S = 60
_AT_EXIT_S = 3
_CLAIMS = "notified"


class Notifier:
    def __init__(self, command: list[str], job: Job, environment: dict[str, str]) -> None:
        self._command, self._job, self._environment = command, job, environment
        self._threads: list[threading.Thread] = []
        learn(environment, command)  # its own error may quote the webhook

    def tell(self, diagnosis: Diagnosis, finding: Finding) -> None:
        snapshot = diagnosis.snapshot
        failed_early = finding.ended_job and not snapshot.ranks
        if 0 not in snapshot.ranks and not (finding.code in LOCAL_CODES and finding.ranks) and not failed_early:
            return
        text = f"ddptop: job {snapshot.job.id}: {one_line(finding)}"
        for_slack = {"text": html.escape(text, quote=False), "mrkdwn": False}  # it reads <...> as links and mentions
        message = {
            "job": report_json.job(diagnosis),
            "finding": report_json.finding(finding),
            **for_slack,
            "plain_text": text,
        }
        is_shared = finding.code in LOCAL_CODES and (snapshot.ranks or failed_early)
        claim = f"{finding.code}-{snapshot.attempt}" if is_shared else None
        # Nodes count steps alike, but for the one that a rank is stuck in.
        claims = [f"{claim}-{snapshot.steps + near}" for near in (0, 1)] if claim else []
        if not claims and (snapshot.unseen or len(snapshot.nodes) > 1):  # another launcher may take the lead
            culprit = finding.ranks[0] if len(finding.ranks) == 1 else ""
            claims = [f"{finding.code}-{finding.cause}-{snapshot.attempt}-{culprit}"]
        thread = threading.Thread(target=self._run, args=(json.dumps(message), claims), daemon=True)
        self._threads = [*(thread for thread in self._threads if thread.is_alive()), thread]
        thread.start()

    def finish(self) -> None:
        """A command that takes longer goes on by itself."""
        deadline = time.monotonic() + _AT_EXIT_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _is_first(self, claims: list[str]) -> bool:
        """In a shared folder, several nodes can see the same crash or hang."""
        try:
            for claim in claims if self._job.recording else ():
                Path(self._job.recording or "", _CLAIMS, claim).mkdir(parents=True)
        except FileExistsError:
            return False
        except OSError:
            return True  # better twice than never
        return True

    def _run(self, message: str, claims: list[str]) -> None:
        if not self._is_first(claims):
            return
        try:
            with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
                given.write(f"{message}\n".encode())
                given.seek(0)
                process = subprocess.Popen(
                    self._command, stdin=given, stdout=said, stderr=said, env=self._environment, start_new_session=True
                )
                with ignoring(subprocess.TimeoutExpired):
                    process.wait(_LIMIT_S)
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    problem = f"it was ended after {_LIMIT_S} s"
                else:
                    said.seek(0)
                    problem = f"it exited with {process.returncode}: {output_line(said.read(300).strip())}"
                if process.wait():
                    say(f"--notify failed, and the job is not affected: {mask(problem)}")
        except OSError as error:
            say(f"--notify failed, and the job is not affected: {error.strerror}")
