"""A rank's counters. They only add up, so any period of the run is the difference of two readings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ..wire.codes import COMPILE, EPOCH_START, GPU_WORK, OPTIMIZER
from . import causes
from .arrays import Ints
from .totals import LoaderTally


class Parts(NamedTuple):
    """Microseconds."""

    compute: int = 0
    comm: int = 0
    data_wait: int = 0
    peer_wait: int = 0
    host: int = 0

    @property
    def total(self) -> int:
        return sum(self)


# Each phase, in the order of `codes`, with the part that it belongs to. Peer wait is then taken out of comm.
PHASES = {
    "host": "host", "data": "data_wait", "epoch_start": "data_wait", "forward": "compute", "backward": "compute",
    "optimizer": "compute", "blocked": "comm", "gc": "host", "compile": "host", "scatter": "comm",
    "replicate": "comm", "gather": "comm",
}  # fmt: skip
_TO_PARTS = np.array([[part == field for field in Parts._fields] for part in PHASES.values()], np.int64)
_NO_TIME = (0,) * len(PHASES)
_PEER_WAIT = np.array(Parts(comm=-1, peer_wait=1))
_NO_KERNEL = np.array([Parts(compute=-1, host=1), Parts(compute=-1, data_wait=1)])


class Tally(Struct, gc=False):
    """`phases_us` and the first seven figures cover all of a rank's time. The rest leave out disturbed steps."""

    phases_us: list[int]
    steady_phases_us: list[int]
    lost_us: list[int]  # this rank's own time, by cause
    events: list[int]
    lead_us: list[int]  # how far ahead it would be without each cause
    peer_us: int  # of the time blocked
    caused_us: int  # other ranks' avoidable waiting, charged to this one
    steps: int
    batches: int
    calls: int  # of collectives, sends and receives
    unsteady_steps: int
    unsteady_batches: int
    steady_peer_us: int
    bubble_us: int  # waiting that a pipeline with even work would have too
    replayed_us: int  # what the steady time comes to in the replay of the run as it was
    syncs: int
    sync_bytes: int
    quickest_us: int  # the transfers, had each been as quick as the best of its kind
    extra_syncs: int
    lone_batches: int  # worked through while the other ranks had none
    lone_times: int
    lone_us: int  # of the pauses
    stalled_us: int  # of the other pauses: the long ones, that have a stack
    passes: int  # of backward, in a pipeline
    sends: int
    joint_lead_us: int  # how far ahead it would be without all of `causes.APART` at once
    slack_us: int  # of each lead: waits for a rank that had not come
    idle_us: int  # of all forward, backward and optimizer time, warm-up included: with no kernel
    copy_us: int  # and in copies from the host
    loaders: dict[int, LoaderTally]

    @property
    def steady_us(self) -> int:
        return sum(self.steady_phases_us)

    @property
    def steady_steps(self) -> int:
        """To divide the steady figures by. Batches stand in where nothing steps."""
        return max(1, self.steps - self.unsteady_steps if self.steps else self.batches - self.unsteady_batches)

    @property
    def start_up_us(self) -> list[int]:
        """In warm-up: starting workers, and compiling."""
        return [self.phases_us[each] - self.steady_phases_us[each] for each in (EPOCH_START, COMPILE)]

    @property
    def own_input_us(self) -> int:
        """The wait for data that is no DataLoader's."""
        return max(0, self.lost_us[causes.INPUT] - sum(tally.wait_us for tally in self.loaders.values()))

    @property
    def compute_us(self) -> list[int]:
        """Forward, backward and optimizer."""
        return self.steady_phases_us[OPTIMIZER - 2 : OPTIMIZER + 1]


_KEYS = {"phases_us": PHASES, "steady_phases_us": PHASES} | dict.fromkeys(
    ("lost_us", "events", "lead_us"), dict.fromkeys(causes.NAMES, "")
)
_SINGLES = Tally.__struct_fields__[len(_KEYS) : -1]
NAMES = [*(f"{name}.{key}" for name, keys in _KEYS.items() for key in keys), *_SINGLES]
AT = {name: NAMES.index(name) for name in _SINGLES}
SPAN = {
    name: slice(first := NAMES.index(f"{name}.{next(iter(keys))}"), first + len(keys)) for name, keys in _KEYS.items()
}


def tally_of(counters: list[int], loaders: dict[int, LoaderTally]) -> Tally:
    fields = [*(counters[span] for span in SPAN.values()), *counters[-len(_SINGLES) :], loaders]
    return Tally(*fields)  # type: ignore[arg-type]


def tallied(us: Sequence[int]) -> list[int]:
    """A span's durations by the phases that totals have, where the optimizer's includes the GPU's other work."""
    if len(us) <= GPU_WORK:
        return [*us, *_NO_TIME[len(us) :]]
    return [*us[:OPTIMIZER], us[OPTIMIZER] + us[GPU_WORK], *us[OPTIMIZER + 1 : GPU_WORK]]


def parts_of(phases_us: Ints, peer_us: Ints, idle_us: Ints | int = 0, copy_us: Ints | int = 0) -> Ints:
    """A row of `Parts` for each row of phases."""
    parts: Ints = phases_us @ _TO_PARTS
    parts += np.clip(peer_us, 0, parts[:, 1])[:, None] * _PEER_WAIT
    for us, move in zip((idle_us, copy_us), _NO_KERNEL, strict=True):
        parts += np.clip(us, 0, parts[:, 0])[:, None] * move
    return parts


def parts_in(counters: Ints) -> Ints:
    return parts_of(
        counters[:, SPAN["phases_us"]], *(counters[:, AT[name]] for name in ("peer_us", "idle_us", "copy_us"))
    )
