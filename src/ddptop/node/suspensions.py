"""Time in which the job was suspended together with ddptop, as by Ctrl-Z or a scheduler. It counts for nothing."""

import time
from collections import deque

from ..wire import procfs

_GAP_NS = 3_000_000_000  # the collector looks four times a second
_SLACK_NS = 1_000_000_000  # processes are stopped and resumed one by one
_REST_NS = 250_000_000
_KEPT = 8


class Suspensions:
    def __init__(self) -> None:
        self._stretches: deque[list[int]] = deque(maxlen=_KEPT)  # each its start and end, on the monotonic clock
        self._looked_ns, self._busy_ns = time.monotonic_ns(), _busy_ns()
        self._is_stopped = False

    def look(self, job_is_stopped: bool) -> None:
        """Call it in each turn of the collector's loop. A gap between two calls means that it was stopped itself."""
        now_ns, busy_ns = time.monotonic_ns(), _busy_ns()
        if self._is_stopped:
            self._stretches[-1][1] = now_ns
        elif now_ns - self._looked_ns - (busy_ns - self._busy_ns) > _GAP_NS:
            self._stretches.append([self._looked_ns + _REST_NS, now_ns])
        elif job_is_stopped:
            self._stretches.append([now_ns, now_ns])
        self._looked_ns, self._busy_ns, self._is_stopped = now_ns, busy_ns, job_is_stopped

    def are_recent(self) -> bool:
        """Whether a span that is read now may have some."""
        return bool(self._stretches) and time.monotonic_ns() - self._stretches[-1][1] < _GAP_NS + _SLACK_NS

    def within_ns(self, start_ns: int, end_ns: int) -> int:
        """How much of a stretch in which a rank did nothing new was suspended. A rank that went on was not."""
        return sum(
            max(0, min(end_ns, until_ns) - max(start_ns, since_ns))
            for since_ns, until_ns in self._stretches
            if start_ns - _SLACK_NS <= since_ns and until_ns <= end_ns + _SLACK_NS
        )

    def taken_from(self, us: tuple[int, ...], end_ns: int) -> tuple[int, ...]:
        """A span's durations by phase, with its suspended time taken out of the longest."""
        if not self._stretches or not (cut_us := self.within_ns(end_ns - 1000 * sum(us), end_ns) // 1000):
            return us
        longest = us.index(max(us))
        return (*us[:longest], max(0, us[longest] - cut_us), *us[longest + 1 :])


def _busy_ns() -> int:
    """This thread's time on a core or waiting for one, as a crowded host is no suspension."""
    return sum(map(int, procfs.read("/proc/thread-self/schedstat").split()[:2]))
