"""What a viewer may ask of a running job, whether it reads one collector or many."""

import time
from abc import ABC, abstractmethod
from collections import deque

from ..findings.diagnose import Diagnosis, diagnose
from ..job.model import Model
from ..job.scale import beat_s
from ..job.snapshot import Snapshot
from ..node.protocol import Request, Update
from .archive import Archive

_OUTPUT_KEPT = 5000
_SILENT_S = 2


class Watched(ABC):
    def __init__(self) -> None:
        self.model = Model()
        self.output: deque[str] = deque(maxlen=_OUTPUT_KEPT)
        self.answers: deque[Update] = deque()
        self._heard = time.monotonic()
        self._latest: tuple[object, Diagnosis] | None = None

    @property
    def ended(self) -> bool:
        nodes = self.model.state.nodes.values()
        return bool(nodes) and all(node.end for node in nodes)

    @property
    @abstractmethod
    def connected(self) -> bool: ...

    @property
    @abstractmethod
    def notices(self) -> list[str]: ...

    @abstractmethod
    def poll(self, timeout_s: float) -> bool:
        """Take what has been sent, waiting this long for it. Whether there is something new to show."""

    @abstractmethod
    def send(self, request: Request) -> None: ...

    @abstractmethod
    def archive(self) -> Archive | None:
        """The job's past, if its recording can be read from here."""

    @abstractmethod
    def close(self) -> None: ...

    def snapshot(self) -> Snapshot:
        silent_s = self._silent_s
        return self.model.snapshot(self.model.state.at_us + int(silent_s * 1e6) if silent_s > _SILENT_S else None)

    def diagnosis(self) -> Diagnosis:
        """Of many ranks, one for each beat, unless it grows stale."""
        state = self.model.state
        made_of = (
            (state.first_us, state.beat_us) if beat_s(len(state.ranks)) > 1 and self._silent_s < _SILENT_S else None
        )
        if made_of is None or self._latest is None or self._latest[0] != made_of:
            self._latest = made_of, diagnose(self.snapshot())
        return self._latest[1]

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - self._heard

    def wait_for_tick(self, timeout_s: float) -> None:
        beat_us, deadline = self.model.state.beat_us, time.monotonic() + timeout_s
        while self.model.state.beat_us == beat_us and not self.ended and time.monotonic() < deadline:
            self.poll(0.1)
