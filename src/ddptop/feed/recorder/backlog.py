"""A collector's last minutes, for a viewer that joins it with other nodes."""

from collections import deque

from ...job.state import State
from ...recording.codec import pack

KEPT_S = 600
_RUN = 30  # digests
_MAX_BYTES = 4 << 20  # half of what the collector will queue for a viewer


class Backlog:
    """Runs of packed digests, each with the packed state that came before it."""

    def __init__(self, state: State) -> None:
        self._runs: deque[tuple[bytes, list[bytes]]] = deque([(pack(state), [])], maxlen=KEPT_S // _RUN + 1)
        self._attempt = state.attempt

    def add(self, digest: bytes, after: State) -> None:
        if after.attempt != self._attempt:
            self._runs.clear()
            self._runs.append((pack(State()), []))
            self._attempt = after.attempt
        self._runs[-1][1].append(digest)
        if len(self._runs[-1][1]) >= _RUN:
            self._runs.append((pack(after), []))
            while len(self._runs) > 2 and sum(len(each) for _, run in self._runs for each in run) > _MAX_BYTES:
                self._runs.popleft()

    def last(self, seconds: int) -> tuple[bytes, list[bytes]] | None:
        """At least this many digests, if there are as many, and the state before them. None for less than a run."""
        if seconds < _RUN:
            return None
        runs = list(self._runs)[-1 - (seconds + _RUN - 1) // _RUN :]
        return runs[0][0], [digest for _, run in runs for digest in run]
