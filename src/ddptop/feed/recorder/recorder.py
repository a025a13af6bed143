"""The collector's memory: it records each tick, and keeps a model for summaries and for new viewers."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import TimeoutError as FutureTimeout
from pathlib import Path

from ...findings.diagnose import diagnose, suspects
from ...job.model import Model
from ...job.state import CACHE_VERSION
from ...node.jobs import Job
from ...node.protocol import Hello, Welcome
from ...recording.codec import pack
from ...recording.writer import Writer
from ...wire.background import in_thread
from ...wire.debug import Contained, ignoring
from ...wire.errors import UserError
from ...wire.samples import Tick
from ..cursor import Cursor
from ..recorded import open_node
from .backlog import Backlog
from .earlier import Earlier
from .mailbox import Mailbox
from .outbox import Outbox

SUMMARY_EVERY_US = 30_000_000
_SHOWN_S = 5


class Recorder:
    """Writes ticks, and now and then the model that they have led to."""

    def __init__(self, writer: Writer | None, model: Model, summarized: int = 0) -> None:
        self.writer = writer
        self.model = model
        self._summary_us = model.state.at_us
        self.outbox = Outbox()
        self._digested_us = model.state.at_us
        self._summarized = summarized  # incidents that are in a summary already

    def take(self, tick: Tick, is_shown: bool = False, claims: Iterable[str] | None = None) -> bytes:
        """Gives the packed digest, if one is due."""
        state = self.model.state
        if tick.attempt != state.attempt and state.at_us:
            self.summarize()
            self._summarized = self._digested_us = 0
        if self.writer is not None:
            self.writer.write(tick)
        self.model.apply(tick)
        self._summary_us = self._summary_us or tick.at_us
        if tick.end or tick.at_us - self._summary_us >= SUMMARY_EVERY_US:
            self.summarize()
        with Contained(self.model.state.failures, "making a digest for other nodes"):
            return self._digest(tick, is_shown, claims)
        return b""

    def _digest(self, tick: Tick, is_shown: bool, claims: Iterable[str] | None) -> bytes:
        state = self.model.state
        if tick.attempt != state.attempt or not (digest := self.outbox.take(tick, self.model.digest, state, is_shown)):
            return b""
        digest.claims = None if claims is None else sorted(claims)
        packed, after_us, self._digested_us = pack(digest), self._digested_us, tick.at_us
        if self.writer and any((rank.facts.world_size or 0) > len(state.ranks) for rank in state.ranks.values()):
            self.writer.write_digest(after_us, packed)
        return packed

    def summarize(self) -> None:
        state = self.model.state
        new = state.incidents - self._summarized
        if self.writer is not None:
            with Contained(state.failures, "saving a summary"):
                incidents = pack(list(self.model.incidents)[-new:]) if new else b""
                self.writer.write_summary(state.attempt, state.at_us, pack(state), incidents)
        self._summary_us, self._summarized = state.at_us, state.incidents


class Memory:
    def __init__(self, job: Job) -> None:
        model, summarized, earlier = Model(), 0, Earlier()
        with ignoring(FutureTimeout, UserError, OSError):  # a stalled disk costs the past alone
            model, summarized = in_thread(lambda: _resume(job)).result(timeout=3)
            earlier = in_thread(lambda: Earlier.of_recording(job, model)).result(timeout=3)
        writer = Writer(Path(job.recording), job.node, job.max_bytes) if job.recording else None
        self._recorder = Recorder(writer, model, summarized)
        self._job = job
        self._backlog = Backlog(model.state)
        self._mailbox = Mailbox(Path(job.recording)) if job.recording else None
        self._earlier = earlier
        self._shown_until = 0.0
        self._claims: frozenset[str] = frozenset()
        self.stacks_wanted = False
        self.attempt = max(job.attempt, model.state.attempt)
        self.hung = False
        self.suspects: dict[tuple[int, int, int], bool] = {}

    @property
    def problem(self) -> str:
        writer = self._recorder.writer
        return (writer.problem or "") if writer else "This job is not being recorded: no folder could be made for it."

    def take(self, tick: Tick) -> bytes:
        with Contained(self._recorder.model.state.failures, "adding up earlier attempts"):
            self._earlier.tell(tick, self._recorder.model)
        digest = self._recorder.take(tick, time.monotonic() < self._shown_until, self._claims)
        with Contained(self._recorder.model.state.failures, "keeping digests for other nodes"):
            if digest:
                self._backlog.add(digest, self._recorder.model.state)
        with Contained(self._recorder.model.state.failures, "choosing which stacks to take"):
            self._choose_stacks()
        return digest

    def show(self) -> None:
        self._shown_until = time.monotonic() + _SHOWN_S

    def _choose_stacks(self) -> None:
        model = self._recorder.model
        diagnosis = diagnose(model.snapshot())
        self.hung = diagnosis.state == "hung"
        ask = self._mailbox.take() if self._mailbox and diagnosis.snapshot.unseen else None
        self.stacks_wanted = bool(ask and ask.stacks)
        asked = [each for each in (ask.focus if ask else ()) if each[0] in model.state.ranks]
        self._claims, before = diagnosis.claims, self._claims
        if asked or self._claims - before or (ask and not model.state.ranks.keys().isdisjoint(ask.shown)):
            self.show()
        self.suspects = {**suspects(diagnosis), **dict.fromkeys(asked, True)}

    def welcome(self, hello: Hello) -> Welcome:
        model = self._recorder.model
        state, digests = self._backlog.last(hello.past_s) or (pack(model.state), [])
        to_come = pending.incidents if hello.past_s and (pending := self._recorder.outbox.pending) else []
        return Welcome(
            state,
            pack([incident for incident in model.incidents if incident not in to_come]),
            digests,
            node=self._job.node,
            now_us=time.time_ns() // 1000,
            recording=os.fsencode(self._job.recording or ""),
            version=CACHE_VERSION,
        )

    def close(self) -> None:
        if self._recorder.writer is not None:
            self._recorder.writer.close(timeout_s=5)


def _resume(job: Job) -> tuple[Model, int]:
    """Go on from where an earlier collector of this job stopped."""
    archive = open_node(Path(job.recording), job.node, job.attempt) if job.recording else None
    if archive is None:
        return Model(), 0
    cursor = Cursor(archive)
    cursor.seek_end()
    return cursor.model, len(archive.incident_times())
