"""`--end-hung-after`: ends a job that has hung for too long, on every node.

The node that sees the hang leaves an order in the recording, which the others read while their own ranks stand still.
"""

import os
import threading
import time
from pathlib import Path

from ..feed.live.shared import Shared
from ..findings import words
from ..findings.diagnose import Diagnosis
from ..findings.hangs.auto_kill import asleep_us, reason_to_spare
from ..launch.termination import end_job
from ..node.protocol import Request
from ..wire.codes import ENDED_HUNG
from ..wire.debug import ignoring
from .terminal import say

_ORDER = "end-hung"
_EVIDENCE_S = 3  # for stacks and dumps to be taken and recorded, and for the other nodes to hear


class HangLimit:
    def __init__(self, live: Shared, limit_s: float, variables: dict[str, str]) -> None:
        self._live, self._limit_us, self._variables = live, limit_s * 1e6, variables
        self._order = Path(live.job.recording or live.job.folder, _ORDER)
        self._obeyed = self._read_order()  # one that an earlier run left
        self._ended_attempt: int | None = None
        self._due: float | None = None
        self._spared = ""
        self._ending: threading.Thread | None = None

    def finish(self) -> None:
        """The command has exited, and what it left running is yet to be killed."""
        if self._ending is not None:
            self._ending.join()

    def status_for(self, status: int) -> int:
        """Another node may have ended its ranks first, which makes these fail."""
        ordered = self._live.model.state.hang_snapshot is not None and self._read_order() != self._obeyed
        return ENDED_HUNG if ordered or self._ended_attempt == self._live.model.state.attempt else status

    def hear(self, diagnosis: Diagnosis) -> None:
        own = self._live.model.state
        if self._ended_attempt == own.attempt:
            return
        if own.hang_snapshot is None:
            self._due, self._spared = None, ""
            return
        ordered = self._read_order() != self._obeyed
        if self._due is None and (ordered or self._is_overdue(diagnosis)):
            self._due = time.monotonic() + _EVIDENCE_S
            self._live.send(Request("stacks"))
            self._live.send(Request("dumps"))
        elif self._due is not None and time.monotonic() >= self._due:
            self._due = None
            if ordered or self._is_overdue(diagnosis):  # the new stacks may have changed that
                self._end(ordered)

    def _is_overdue(self, diagnosis: Diagnosis) -> bool:
        still = diagnosis.snapshot.hang_snapshot
        if diagnosis.state != "hung" or still is None or still.for_us < self._limit_us:
            return False
        reason = reason_to_spare(diagnosis.snapshot)
        if reason and reason != self._spared and not self._live.another_leads:
            say(f"--end-hung-after leaves the job running, as {reason}.")
        self._spared = reason or ""
        return reason is None and asleep_us(diagnosis.snapshot) >= self._limit_us

    def _end(self, ordered: bool) -> None:
        if not ordered:
            with ignoring(OSError):
                self._order.write_text(os.urandom(8).hex())
        state = self._live.model.state
        self._obeyed, self._ended_attempt = self._read_order(), state.attempt
        hung_us = state.hang_snapshot.for_us if state.hang_snapshot else 0
        say(f"ending the job's ranks, which have hung for {words.duration(hung_us)}.")
        pids = [rank.facts.pid for rank in state.ranks.values() if rank.facts.pid]
        self._ending = threading.Thread(target=end_job, args=(self._live.job.pid, pids, self._variables), daemon=True)
        self._ending.start()

    def _read_order(self) -> str:
        with ignoring(OSError, ValueError):
            return self._order.read_text()
        return ""
