"""Follows all nodes in a shared folder on a thread of its own, so that a stalled disk freezes nothing else."""

import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ...findings.diagnose import Diagnosis, diagnose
from ...job.model import Model
from ...job.scale import beat_s
from ...node.jobs import Job
from ...recording.layout import ALL_NODES
from ...recording.writer import Writer
from ...wire.debug import dropped
from ...wire.errors import UserError
from ..archive import FOREVER_US
from ..cursor import Cursor
from ..garbage import spare_garbage_collection
from ..merge import FOCUS_EVERY_S, wanted_focus
from ..merged import Merged
from ..opening import open_recording
from ..recorder import mailbox
from .lead import LOOK_EVERY_S, Lead

_EVERY_S = 1.0
_HURRY_S = 0.2
_STACKS_S = 4  # for how long a wish for stacks is repeated


class Seen(NamedTuple):
    diagnosis: Diagnosis
    notices: list[str]
    when: float  # by the monotonic clock


class Follower:
    def __init__(self, job: Job, lead: Lead | None) -> None:
        """A launcher's follows only while it has the lead. It saves checkpoints, which spare viewers the whole run."""
        self.seen: Seen | None = None  # None while the folder holds no other node
        self.looked = threading.Event()
        self._job = job
        self._folder = Path(job.recording or "")
        self._lead = lead
        self._is_on = lead is None or lead.is_first
        self._writer: Writer | None = None
        self._cursor: Cursor | None = None
        self._wake, self._over = threading.Event(), threading.Event()
        self._stop_at = float("inf")
        self._stacks = ("", 0.0)
        self._watched: tuple[list[tuple[int, int, int]], float] = ([], 0.0)
        self._shown: tuple[list[int], float] = ([], 0.0)
        self._posted = 0.0
        self._made_of = (0, 0)
        if not self._is_on:
            self.looked.set()
        self._keeper = threading.Thread(target=self._keep_lead, name="ddptop-lead", daemon=True)
        self._keeper.start()
        self._thread = threading.Thread(target=self._run, name="ddptop-follower", daemon=True)
        self._thread.start()

    @property
    def another_leads(self) -> bool:
        return self._lead is not None and self._lead.is_anothers

    def ask_for_stacks(self) -> None:
        self._stacks = (os.urandom(4).hex(), time.monotonic() + _STACKS_S)
        self._wake.set()

    def focus(self, targets: list[tuple[int, int, int]]) -> None:
        """Has these sampled too, for a few seconds."""
        self._watched = (targets, time.monotonic() + _STACKS_S)

    def show(self, ranks: list[int]) -> None:
        """Has their nodes hold nothing back, for a few seconds."""
        self._shown = (ranks, time.monotonic() + _STACKS_S)

    def stop(self, patience_s: float) -> None:
        """Gives the other nodes this long to end too."""
        self._stop_at = time.monotonic() + patience_s
        self._wake.set()
        self._thread.join(patience_s + 2 if patience_s else 0.5)

    def _keep_lead(self) -> None:
        """Not on the follower's thread, as one look can take longer than the others wait."""
        while self._lead is not None and not self._over.is_set():
            self._is_on = self._lead.is_held()
            self._over.wait(LOOK_EVERY_S)

    def _run(self) -> None:
        while True:
            last_look = time.monotonic() >= self._stop_at
            try:
                if self._is_on:
                    self._look()
                else:
                    self._cursor = self.seen = None
            except UserError:  # the folder is empty yet, or gone
                dropped()
                self._cursor = None
            self.looked.set()
            stopping = self._stop_at < float("inf")
            if last_look or (stopping and (self.seen is None or self.seen.diagnosis.snapshot.ended)):
                break
            self._wake.wait(_HURRY_S if stopping else _EVERY_S)
            self._wake.clear()
        self._over.set()
        if self._posted:
            mailbox.clear(self._folder)
        if self._lead is not None and self._cursor is not None and self._cursor.model.state.ended:
            self._keeper.join()
            self._lead.end()
        if self._writer is not None:
            if self._cursor is not None and isinstance(self._cursor.archive, Merged):
                self._cursor.archive.checkpoints.save(FOREVER_US)
            self._writer.close(1)

    def _look(self) -> None:
        fresh = self._cursor is None
        cursor = self._cursor = self._cursor or Cursor(open_recording(self._folder))
        if fresh:
            cursor.seek_end()
        grew = cursor.follow() or fresh
        archive = cursor.archive
        if not isinstance(archive, Merged) or self._job.node not in archive.nodes:
            self.seen = None
            return
        # Every later reader would inherit a guessed offset.
        if self._lead is not None and (archive.knows_clocks or cursor.model.state.ended):
            self._writer = self._writer or Writer(self._folder, ALL_NODES, self._job.max_bytes)
            archive.checkpoints.writer = self._writer
        if grew:
            self.seen = Seen(self._diagnosis(cursor.model), archive.notices, time.monotonic())
        if self.seen is not None:
            self._post(self.seen.diagnosis)

    def _diagnosis(self, model: Model) -> Diagnosis:
        """Of many ranks, one for each beat."""
        made_of, before = (model.state.first_us, model.state.beat_us), self._made_of
        if self.seen and beat_s(len(model.state.ranks)) > 1 and made_of == before:
            return self.seen.diagnosis
        self._made_of, diagnosis = made_of, diagnose(model.snapshot())
        spare_garbage_collection(diagnosis.snapshot)
        return diagnosis

    def _post(self, diagnosis: Diagnosis) -> None:
        now = time.monotonic()
        stacks = self._stacks[0] if now < self._stacks[1] else ""
        focus = (self._watched[0] if now < self._watched[1] else []) + wanted_focus(diagnosis)
        shown = self._shown[0] if now < self._shown[1] else []
        if stacks or ((focus or shown) and now - self._posted > FOCUS_EVERY_S / 2):
            self._posted = now
            mailbox.post(self._folder, focus, stacks, shown)
