"""Ticks or digests in, snapshots out."""

from collections import deque
from collections.abc import Iterable

from msgspec import structs

from ..wire.debug import Contained
from ..wire.pace import SEEN_US
from ..wire.samples import JobFacts, RankFacts, Tick
from . import hang_snapshot, history, incidents, intake, loader_totals, readings, trend, waits
from .digest import NEW_KIND_OF_STEP, Digest, install
from .periods import Period, periods
from .process_groups import Groups
from .reduction import OnSpan, Reduction, ranks_in
from .scale import beat_s, is_large
from .settlement import Settlement
from .snapshot import STALE_US, Snapshot, take_snapshot
from .state import CACHE_VERSION, RankState, State, values_of
from .totals import Incident, NodeState, Table, Trend

_SECOND_US = 1_000_000
_JITTER_US = 300_000  # a tick may come this early; among many nodes, another follows at once
_BASELINE_US = 30_000_000
_BASELINE_STEPS = 8
_STEP_TIMES_KEPT = 200
_HYSTERESIS = 0.8
_UNSETTLED_US = 30_000_000  # by then the ranks of a large job have shown that they make no steps together
_YOUNG_US = 10_000_000
_COMPARING = "comparing the ranks"


class Model:
    def __init__(self, state: State | None = None, past: Iterable[Incident] = ()) -> None:
        self.on_span: OnSpan | None = None
        self.in_full = False  # every span is replayed, however large the job
        self.digest = Digest("", 0)  # of the latest tick
        self._was_lost = False  # the node of that tick
        self._begin(state or State(), past)

    def _begin(self, state: State, past: Iterable[Incident] = ()) -> None:
        self.state = state
        self.incidents = deque(past, maxlen=incidents.KEPT)
        self._groups = Groups()
        self._lowest = min(state.ranks, default=None)
        self._periods: tuple[Period, Period] | None = None
        for rank in state.ranks.values():
            self._groups.learn(rank.facts.groups)
        if not state.cache:
            state.cache = CACHE_VERSION
            for rank in () if state.unread else state.ranks.values():
                readings.sum_up_samples(rank)
            waits.update_waits(state, self._groups)
            hang_snapshot.update(state, self._heard())

    def apply(self, tick: Tick) -> Settlement | None:
        """Does the node's part of the work too. Returns the settlement, if this tick led to one."""
        if not self._enter(tick.node, tick.attempt, tick.at_us, ranks_in(tick), tick.job):
            return None
        self.digest = Reduction(self.state, self._groups, tick, self.on_span, self.in_full).digest
        return self._join(self.digest, 0)

    def join(self, digest: Digest, offset_us: int = 0) -> None:
        """Takes what another process has made of a node's ticks. `offset_us` is added to its times."""
        if self.take_in(digest, offset_us):
            self._join(digest, offset_us)

    def take_in(self, digest: Digest, offset_us: int) -> bool:
        """Only what it says of the node and its ranks. False if it is of an earlier attempt."""
        if not self._enter(digest.node, digest.attempt, digest.at_us + offset_us, digest.ranks):
            return False
        ranks = list(map(self.state.ranks.__getitem__, digest.ranks))
        with Contained(self.state.failures, "reading a node's digest"):
            digest.rows = intake.adjusted(digest, ranks, offset_us)
            install(self.state, digest, ranks, offset_us)
            for rank in ranks if "facts" in digest.changes else ():
                self._groups.learn(rank.facts.groups)
        return True

    def settlement(self) -> Settlement | None:
        """Of all rows up to now."""
        return Settlement.of_all(self.state, self._groups, self._heard())

    def snapshot(self, now_us: int | None = None) -> Snapshot:
        """`now_us` is for a live job, whose data grows stale when no tick comes."""
        state = self.state
        counters, traffic = state.current, state.current_traffic
        with Contained(state.failures, _COMPARING):
            if not state.fresh and beat_s(len(state.ranks)) == 1 and (settlement := self.settlement()):
                counters, traffic = settlement.counters(), settlement.traffic()
        both = self._periods or periods(state, counters)
        return take_snapshot(state, self._groups, both, counters, traffic, tuple(self.incidents), now_us)

    def _enter(self, node: str, attempt: int, at_us: int, numbers: list[int], job: JobFacts | None = None) -> bool:
        if attempt < self.state.attempt:
            return False
        if attempt > self.state.attempt or not self.state.first_us:
            self._begin(State(self.state.job, attempt, at_us, baseline_us=at_us))
        state, known = self.state, self.state.nodes.get(node)
        self._was_lost = known is not None and 0 < known.at_us < state.at_us - STALE_US
        state.resumed_us = at_us if self._was_lost else state.resumed_us
        state.at_us, state.fresh, state.job = max(state.at_us, at_us), False, job or state.job
        self._periods = self._periods if beat_s(len(state.ranks)) > 1 else None
        if node not in state.nodes:
            state.nodes[node] = NodeState()
        for number in numbers:
            if number not in state.ranks:
                self._add_rank(number, node)
        return True

    def _add_rank(self, number: int, node: str) -> None:
        if self._lowest is None or number < self._lowest:
            self._lowest = number
            _forget_steps(self.state)  # they are that rank's
        rank = self.state.ranks[number] = RankState(RankFacts(number), node)
        if not self.state.can.see_inside:
            rank.warm_up_us = 0  # the job had been running before it was seen
        self._periods = None

    def _join(self, digest: Digest, offset_us: int) -> Settlement | None:
        state, at_us = self.state, digest.at_us + offset_us
        node = state.nodes[digest.node]
        node.at_us, node.end = at_us, digest.end
        state.arrived += digest.rows
        state.overflows += digest.overflows
        intake.note_stays(state, digest.stays_us)
        for incident in digest.incidents:
            self._report(structs.replace(incident, at_us=incident.at_us + offset_us))
        for step in digest.steps if digest.ranks[:1] == [self._lowest] else ():
            _forget_steps(state) if step == NEW_KIND_OF_STEP else _add_step(state, *step)
        if state.hang_snapshot and not self._was_lost:  # whose progress may be from long before
            hang_snapshot.note_progress(state, self._groups, digest)
        state.stalled_us = at_us if digest.is_stalled else state.stalled_us
        pause_s = beat_s(len(state.ranks), at_us - state.stalled_us < STALE_US or at_us - state.first_us < _YOUNG_US)
        due_us = state.beat_us + pause_s * _SECOND_US - _JITTER_US // len(state.nodes)
        if at_us >= due_us or (digest.end and state.ended):
            with Contained(state.failures, _COMPARING):
                return self._beat()
        return None

    def _report(self, incident: Incident) -> None:
        self.state.incidents += 1
        self.incidents.append(incident)

    def _beat(self) -> Settlement | None:
        """The work that looks at all ranks together. Hangs never wait for a settlement."""
        state, before, heard = self.state, self.state.current, self._heard()
        state.beat_us = state.at_us
        waits.update_waits(state, self._groups)
        hang_snapshot.note_long_waits(state)
        hang_snapshot.update(state, heard)
        if self.in_full or not is_large(len(state.ranks), intake.count(state)):
            settlement = self._commit(self.settlement())
        elif not (settlement := self._settle_in_part(heard)):
            return None
        state.fresh = True
        self._follow_counters(before)
        return settlement

    def _commit(self, settlement: Settlement | None) -> Settlement | None:
        if settlement is not None:
            settlement.commit(self._report)
        return settlement

    def _settle_in_part(self, heard: set[int]) -> Settlement | None:
        """While a large job moves, only steps that all ranks have finished. The time in progress counts in a stall."""
        state = self.state
        passed_us = state.at_us - state.settled_us
        if (
            passed_us < beat_s(len(state.ranks), state.at_us - state.first_us < _YOUNG_US) * _SECOND_US - _JITTER_US
            and not state.ended
        ):
            return None
        settlement = self._commit(Settlement.of_finished_steps(state, self._groups, heard))
        is_stalled = state.at_us - state.stalled_us < STALE_US and any(
            rank.now and rank.now.for_us > SEEN_US and rank.now.for_us > rank.pace.slow_us
            for rank in state.ranks.values()
        )
        if state.ended or not heard or (settlement is None and (is_stalled or passed_us > _UNSETTLED_US)):
            return self._commit(self.settlement()) or settlement
        return settlement

    def _follow_counters(self, before: Table) -> None:
        state, began_us = self.state, self.state.settled_us
        state.settled_us = state.at_us
        if state.at_us - state.baseline_us >= _BASELINE_US and not state.ended and self._enough_for_a_baseline():
            state.baseline_us = state.at_us
            state.baselines = [[Table(), *state.baselines][-1], state.current]
            for rank in state.ranks.values():
                rank.loader_baselines = [[{}, *rank.loader_baselines][-1], loader_totals.up_to_now(rank)]
        self._periods = both = periods(state, state.current)
        trend.mark(state)
        history.extend(state, before, began_us)
        for number, rank in state.ranks.items():
            if len(rank.loaders) > 1:
                shares = {
                    key: loader_totals.share_of_waits(both[0].tallies[number].loaders, key) for key in rank.loaders
                }
                rank.held_shares = {key: _hold(share, rank.held_shares.get(key, 0)) for key, share in shares.items()}
        helds = state.held or [period.costs for period in both]
        state.held = [list(map(_hold, period.costs, held)) for period, held in zip(both, helds, strict=True)]

    def _enough_for_a_baseline(self) -> bool:
        tables, lowest = [Table(), *self.state.baselines][-1:], sorted(self.state.ranks)[:1]
        old, new = (values_of(table, lowest, ("steps", "batches")) for table in (*tables, self.state.current))
        return bool((new - old).max(initial=0) >= _BASELINE_STEPS) or not self.state.can.time_phases

    def _heard(self) -> set[int]:
        """The ranks that have more to report: they are not gone, and their node is not lost."""
        since_us = self.state.at_us - STALE_US
        return {
            number
            for number, rank in ({} if self.state.ended else self.state.ranks).items()
            if rank.at_us >= since_us and not (rank.usage and rank.usage.state == "X")
        }


def _add_step(state: State, step_us: int, items: int) -> None:
    state.step_times_us = [*state.step_times_us[1 - _STEP_TIMES_KEPT :], step_us]
    state.new_steps = (state.new_steps[0] + 1, state.new_steps[1] + step_us)
    trend.add_step(state, step_us, items)


def _forget_steps(state: State) -> None:
    state.step_times_us, state.trend, state.stretch, state.stretch_steps, state.marks = [], Trend(), [], 0, []


def _hold(share: float, held: float) -> float:
    """A share is held until it has clearly fallen, so that no finding flickers at a threshold."""
    return round(held if _HYSTERESIS * held < share < held else share, 4)
