"""A period of the run, the phase in progress included: each rank's five parts, and each cause's cost."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from ..wire import codes
from . import causes, gpu_idle, loader_totals, pause_kinds
from .arrays import Array, Floats, Ints, ratio
from .once import once
from .state import State, values_of
from .tally import AT, NAMES, SPAN, Parts, Tally, parts_in, parts_of, tally_of
from .totals import LoaderTally, Table

_HIDES_MUCH = 0.15  # of the wall time; the small losses of any job overlap too

T = TypeVar("T")
_NEARLY_EVERY_STEP = 0.8
_ONE_IN = 4  # nodes may have been late
_LOST_US = 5_000_000  # of its time, for a rank to have been lost
_FEW = 2  # collectives, as at the start and the end


class _ByRank(Mapping[int, T]):
    """A value is made when it is asked for, as most never are."""

    def __init__(self, rows: dict[int, int], table: Ints) -> None:
        self._rows, self._table = rows, table

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


class _Parts(_ByRank[Parts]):
    def __getitem__(self, rank: int) -> Parts:
        return Parts._make(self._table[self._rows[rank]].tolist())


class _Tallies(_ByRank[Tally]):
    def __init__(
        self, rows: dict[int, int], counters: Ints, ranks: list[loader_totals.Reading], is_recent: bool
    ) -> None:
        super().__init__(rows, counters)
        self._ranks, self._is_recent = ranks, is_recent
        self._known: dict[int, Tally] = {}

    def __getitem__(self, number: int) -> Tally:
        if number not in self._known:
            rank = self._ranks[row := self._rows[number]]
            starts = rank.loader_baselines[0] if self._is_recent and rank.loader_baselines else {}
            own = {n: loader_totals.minus(tally, starts.get(n)) for n, tally in loader_totals.up_to_now(rank).items()}
            tally = tally_of(self._table[row].tolist(), own)
            if (relayed := rank.relayed) >= 0:
                behind = own.get(relayed) or LoaderTally()
                wait_us, batches = behind.wait_us + tally.own_input_us, sum(behind.fetches.values()) or tally.steps
                own[relayed] = replace(behind, wait_us=wait_us, batches=batches)
            self._known[number] = tally
        return self._known[number]


@dataclass(frozen=True, eq=False)
class Period:
    numbers: list[int]  # of the ranks, in order, with a row for each in the next two
    counters: Ints
    parts_us: Ints
    tallies: Mapping[int, Tally]
    wall_us: int
    steady_us: int
    costs: list[float]  # by cause: the share of the wall time that removing it would give back
    mean: Tally  # over the ranks that have steady time
    idle_us: int = 0  # in the mean over the ranks: short waits for work, which are in no part
    shared: float = 0  # of the costs: what comes back only once several causes are removed

    @cached_property
    def parts(self) -> Mapping[int, Parts]:
        return _Parts(self._rows, self.parts_us)

    @cached_property
    def _rows(self) -> dict[int, int]:
        return dict(zip(self.numbers, range(len(self.numbers)), strict=True))

    @cached_property
    def totals_us(self) -> dict[int, int]:
        return self.keyed(self.parts_us.sum(axis=1))

    @cached_property
    def peer_shares(self) -> dict[int, float]:
        return self.keyed(self.parts_us[:, Parts._fields.index("peer_wait")] / np.maximum(self.parts_us.sum(axis=1), 1))

    @cached_property
    def start_up_us(self) -> dict[int, int]:
        """Each rank's sum of `Tally.start_up_us`."""
        unsteady_us = self.counters[:, SPAN["phases_us"]] - self.counters[:, SPAN["steady_phases_us"]]
        return self.keyed(unsteady_us[:, [codes.EPOCH_START, codes.COMPILE]].sum(axis=1))

    @once
    def by_rank(self, name: str, *places: int) -> dict[int, int]:
        """One field of all tallies. Of a list, the sum over these places, or over all."""
        values = self.counters[:, SPAN[name]] if name in SPAN else self.counters[:, [AT[name]]]
        return self.keyed((values[:, places] if places else values).sum(axis=1))

    def keyed(self, values: Array) -> dict[int, Any]:
        return dict(zip(self.numbers, values.tolist(), strict=True))

    @property
    def replay_error(self) -> float | None:
        """By what share the replay of the run as it was is longer than the run. Costs can be off by as much."""
        return self.mean.replayed_us / self.mean.steady_us - 1 if self.mean.syncs and self.mean.steady_us else None


def periods(state: State, table: Table) -> tuple[Period, Period]:
    """The whole run, and about its last minute."""
    numbers, timed = sorted(state.ranks), state.can.time_phases
    ranks = list(map(state.ranks.__getitem__, numbers))
    unsorted, shares = values_of(table, numbers, NAMES), pause_kinds.shares(ranks)
    rows, frozen = dict(zip(numbers, range(len(numbers)), strict=True)), list(map(loader_totals.reading_of, ranks))
    launches = np.array([rank.launch_shares or (0, 0) for rank in ranks]).reshape(-1, 2)

    def period(counters: Ints, is_recent: bool) -> Period:
        all_us = int(counters[:, SPAN["phases_us"]].sum())
        counters = gpu_idle.sort_launches(pause_kinds.sort_pauses(counters, shares), launches)
        idle_us = (all_us - int(counters[:, SPAN["phases_us"]].sum())) // max(1, len(ranks))
        return _period(numbers, counters, _Tallies(rows, counters, frozen, is_recent), timed, idle_us, len(state.nodes))

    whole = period(unsorted, False)
    if not state.baselines or not state.baselines[0].keys:
        return whole, whole
    recent = np.maximum(unsorted - values_of(state.baselines[0], numbers, NAMES), 0)
    return whole, period(recent, True)


def _period(
    numbers: list[int], counters: Ints, tallies: Mapping[int, Tally], timed: bool, idle_us: int, nodes: int
) -> Period:
    phases_us, steady_us = counters[:, SPAN["phases_us"]], counters[:, SPAN["steady_phases_us"]].sum(axis=1)
    active, wall_us = counters[steady_us > 0], int(phases_us.sum(axis=1).max(initial=0))
    parts = parts_in(counters) if timed else sampled_parts(phases_us)
    costs = np.maximum(_costs(active, wall_us, timed, nodes), 0) if len(active) else np.zeros(causes.COUNT)
    costs = np.minimum(costs * _for_all_steps(active), 1) if len(active) and timed else costs
    shared = _shared_costs(active, wall_us, costs, nodes) if len(active) > 1 and timed else np.zeros(causes.COUNT)
    mean = tally_of((-(-active.sum(axis=0) // max(1, len(active)))).tolist(), {})
    return Period(
        numbers,
        counters,
        parts,
        tallies,
        wall_us,
        int(steady_us.max(initial=0)),
        (costs + shared).tolist(),
        mean,
        idle_us,
        float(shared.sum()),
    )


def sampled_parts(phases_us: Ints) -> Ints:
    """A stack cannot tell backward from the wait at its end. What a rank has more of than any other is waiting."""
    us, totals_us = phases_us.copy(), phases_us.sum(axis=1, keepdims=True)
    least_us = np.rint(ratio(us, totals_us)[totals_us[:, 0] > 0].min(axis=0, initial=1) * totals_us).astype(np.int64)
    us[:, codes.BLOCKED] += us[:, codes.BACKWARD] - least_us[:, codes.BACKWARD]
    us[:, codes.BACKWARD] = least_us[:, codes.BACKWARD]
    return parts_of(us, us[:, codes.BLOCKED] - least_us[:, codes.BLOCKED])


def _costs(counters: Ints, wall_us: int, timed: bool, nodes: int) -> Floats:
    lost_us, totals_us = counters[:, SPAN["lost_us"]], counters[:, SPAN["phases_us"]].sum(axis=1, keepdims=True)
    if not timed:  # no collective is matched, but ranks move in step, so the job loses what the worst of them does
        costs = ratio(lost_us, totals_us).max(axis=0)
    elif len(counters) > 1 and counters[:, AT["syncs"]].mean() <= _FEW and not counters[:, AT["bubble_us"]].any():
        # Ranks that hardly meet each have their own pace, and the slowest one sets the job's.
        steps = np.where(counters[:, AT["steps"]], counters[:, AT["steps"]], counters[:, AT["batches"]])[:, None]
        busy_us, steps = totals_us - counters[:, [AT["peer_us"]]], np.maximum(steps, 1)
        costs = 1 - ((busy_us - lost_us) / steps).max(axis=0) / max(1e-9, (busy_us / steps).max())
    else:
        costs = (
            np.minimum(_least(counters[:, SPAN["lead_us"]], counters, nodes), lost_us.sum(axis=0)).clip(0, wall_us)
            / wall_us
        )
    return np.asarray(costs)


def _least(leads_us: Ints, counters: Ints, nodes: int) -> Ints:
    """The job gains what its last rank does. But a node that is lost, or was late, has missed some of its lead."""
    totals_us = counters[:, SPAN["phases_us"]].sum(axis=1)
    own_us = (leads_us - counters[:, [AT["slack_us"]]])[totals_us > totals_us.max() - _LOST_US]
    place = len(own_us) * (nodes // _ONE_IN) // max(1, nodes)
    found: Ints = np.maximum(leads_us.min(axis=0), np.partition(own_us, place, axis=0)[place])
    return found


def _for_all_steps(counters: Ints) -> Floats:
    """A factor for each cause's cost. Warm-up is not priced, but a fault of nearly every step slows it too."""
    left_out, steps = counters[:, AT["unsteady_steps"]].max(), counters[:, AT["steps"]].max()
    steady_us = counters[:, SPAN["steady_phases_us"]].sum(axis=1).max()
    more = min(left_out / max(1, steps - left_out), counters[:, SPAN["phases_us"]].sum(axis=1).max() / steady_us - 1)
    in_each_step = counters[:, SPAN["events"]].max(axis=0) >= _NEARLY_EVERY_STEP * (steps - left_out)
    return np.asarray(1 + max(0, more) * in_each_step * (steps - left_out > left_out))


def _shared_costs(counters: Ints, wall_us: int, costs: Floats, nodes: int) -> Floats:
    """Faults that run side by side on different ranks hide each other, so removing one gives little back.

    What removing them all gives beyond that is shared out, by how much of each is hidden.
    """
    hidden = np.zeros(causes.COUNT)
    hidden[causes.APART] = (counters[:, SPAN["lost_us"]].max(axis=0) / wall_us - costs)[causes.APART]
    hidden[hidden < _HIDES_MUCH] = 0
    shared = min(
        hidden.sum(),
        int(_least(counters[:, [AT["joint_lead_us"]]], counters, nodes)[0]) / wall_us - costs[causes.APART].sum(),
    )
    return hidden * shared / hidden.sum() if shared >= _HIDES_MUCH and np.count_nonzero(hidden) > 1 else hidden * 0
