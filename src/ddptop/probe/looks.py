"""Adds up looks at the training stream, taken at random moments: whether it had work, and where the host was."""

from __future__ import annotations

import random
import threading
from types import FrameType

from ..wire import ring
from ..wire.codes import BACKWARD, COMPUTE_PHASES, HOST
from ..wire.pace import is_warm
from .cuda_clock import REST_NS, CudaClock, Position
from .layers import schedule
from .rank import rank
from .responder import frames_of_others, own_frames, whose, without_collections
from .timer import Site

# The time between looks grows with their number. A short job needs many for a share to be right within a few points.
_PERIODS_NS, _LOOKS_TO_DOUBLE = (5_000_000, 50_000_000), 600
_LOOKS_IN_A_STALL = 50  # at most, for as long again as it has lasted
_LATE_NS = 500_000
_STACKS_KEPT = 120

_Key = tuple[str, tuple[Site, ...]]  # the torch function that the host was in, and the job's own frames


class Looks:
    def __init__(self, now_ns: int) -> None:
        self.due_ns = self._last_ns = now_ns
        self._count, self._step = 0, rank.steps or rank.batches
        self.model_ns = self.idle_ns = 0  # so far: in the model, and of that with no work
        self._random = random.Random()  # the job's own generator must not move
        self._begin()

    def _begin(self) -> None:
        self._all_ns = self._steps = 0
        # Idle in the model, idle between steps, and busy. Then the parts of the first two for which the GIL was held.
        self._stacks: dict[_Key, list[int]] = {}

    def skip(self, now_ns: int) -> None:
        self._last_ns, self.due_ns, self._step = now_ns, now_ns + _PERIODS_NS[1], rank.steps or rank.batches

    def take(self, clock: CudaClock, at: Position, now_ns: int) -> None:
        """This look stands for the time since the one before. It comes late if another thread held the GIL."""
        last_ns, due_ns = self._last_ns, self.due_ns
        self._count += 1
        period_ns: float = min(_PERIODS_NS[0] << min(self._count // _LOOKS_TO_DOUBLE, 8), _PERIODS_NS[1])
        period_ns = max(period_ns, min((now_ns - rank.through_ns) / _LOOKS_IN_A_STALL, REST_NS))
        self._last_ns, self.due_ns = now_ns, now_ns + int(period_ns * (0.5 + self._random.random()))
        is_usual = schedule.step is None and not rank.flags and is_warm(rank.steps, rank.batches)
        place = _place_of_host() if is_usual and (rank.phase == HOST or rank.phase in COMPUTE_PHASES) else None
        earlier, self._step = self._step, rank.steps or rank.batches
        if is_usual:
            self._all_ns, self._steps = self._all_ns + now_ns - last_ns, self._steps + max(0, self._step - earlier)
        backlog_ns, in_model = clock.backlog_at(due_ns)
        if backlog_ns:
            known_ns = min(due_ns + backlog_ns, now_ns)
            self._add(place, True, in_model, known_ns - last_ns, 0)
            last_ns = due_ns = known_ns
        self._add(place, at.busy, at.in_model, now_ns - last_ns, max(0, now_ns - due_ns - _LATE_NS))

    def _add(self, key: _Key | None, busy: bool, in_model: bool, for_ns: int, late_ns: int) -> None:
        self.model_ns += for_ns * in_model
        self.idle_ns += for_ns * (in_model and not busy)
        if key is None:
            return
        if (times_ns := self._stacks.get(key)) is None:
            key = key if len(self._stacks) < _STACKS_KEPT else ("", key[1][:1])
            times_ns = self._stacks.setdefault(key if len(self._stacks) < 2 * _STACKS_KEPT else ("", ()), [0] * 5)
        times_ns[2 if busy else not in_model] += for_ns
        times_ns[3 + (not in_model)] += late_ns * (not busy)

    def post(self, clock: CudaClock) -> None:
        """The lines that it has seen since the last time."""
        all_us, stacks, steps = self._all_ns // 1000, self._stacks, self._steps
        self._begin()
        frames: dict[Site, int] = {}
        rows = [
            (call, [frames.setdefault(frame, len(frames)) for frame in own], [ns // 1000 for ns in times_ns])
            for (call, own), times_ns in list(stacks.items())
        ]
        posted = {
            "all_us": all_us,
            "steps": steps,
            "frees": clock.frees,
            "retries": clock.retries,
        }
        if rank.ring is not None and not rank.ring.post(ring.LOOKS, {**posted, "frames": list(frames), "rows": rows}):
            rank.ring.post(ring.LOOKS, posted)


def _place_of_host() -> _Key:
    with without_collections():
        frames = frames_of_others()
        call, own = own_frames(frames.get(rank.thread or 0))
        if rank.phase == BACKWARD and len(frames) > 2:  # beside the training thread and the responder
            known = {thread.ident for thread in threading.enumerate() if not _is_foreign(thread)}
            for thread, frame in frames.items():
                if thread not in known and not _is_the_probes(frame) and (inner := own_frames(frame))[1]:
                    return inner[0], inner[1] + own
        return call, own


def _is_foreign(thread: threading.Thread) -> bool:
    """Autograd's thread gets such an object if Python code on it asks for the current one."""
    return type(thread).__name__ == "_DummyThread"


def _is_the_probes(frame: FrameType) -> bool:
    return whose(frame.f_code.co_filename) == "probe"
