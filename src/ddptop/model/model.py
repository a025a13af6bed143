"""Ticks in, snapshots out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter

from msgspec import structs

from ..wire import codes
from ..wire.debug import Contained
from ..wire.samples import Flight, RankFacts, RankTick, Span, Tick
from . import history, incidents, readings, spans, waits
from .groups import Groups
from .periods import Period, periods
from .snapshot import STALE_US, Snapshot, take_snapshot
from .state import Incident, Leg, NodeState, RankState, State
from .syncs import Syncs
from .tally import Tally, copy_of, share_of_waits

_BEAT_US = 1_000_000
_JITTER_US = 300_000  # a tick may come this early; among many nodes, another follows at once
_FLIGHT_STALL_US = 2_000_000
_MARK_US = 30_000_000
_MARK_STEPS = 8
_STEP_TIMES_KEPT = 200
_BACKLASH = 0.8


class Model:
    def __init__(self, state: State | None = None, past: Iterable[Incident] = ()) -> None:
        self.on_span: Callable[[RankState, Span, int, Leg | None], None] | None = None
        self._begin(state or State(), past)

    def _begin(self, state: State, past: Iterable[Incident] = ()) -> None:
        self.state = state
        self.incidents = deque(past, maxlen=incidents.KEPT)
        self._groups = Groups()
        self._report = partial(_keep, state, self.incidents)  # a method would make a cycle, and each seek drops a model
        self._syncs = Syncs(state, self._groups, self._report)
        self._periods: tuple[Period, Period] | None = None
        for rank in state.ranks.values():
            self._groups.learn(rank.facts.groups)

    def apply(self, tick: Tick) -> None:
        if tick.attempt < self.state.attempt:
            return
        if tick.attempt > self.state.attempt or not self.state.first_us:
            self._begin(State(self.state.job, tick.attempt, tick.at_us, mark_us=tick.at_us))
        state, self._periods = self.state, None
        state.at_us = max(state.at_us, tick.at_us)
        state.job = tick.job or state.job
        node = state.nodes.setdefault(tick.node, NodeState())
        node.at_us, node.end = tick.at_us, tick.end
        work = sum([rank.work for each in tick.ranks if (rank := state.ranks.get(each.rank))])
        failures = state.failures
        with Contained(failures, "reading facts and stacks"):
            self._fold_facts(tick)
        ranks = [state.ranks.get(each.rank) or self._rank(each.rank, tick) for each in tick.ranks]
        with Contained(failures, "adding up time"):
            self._fold_spans(ranks, tick)
        with Contained(failures, "following the ranks"):
            for rank, each in zip(ranks, tick.ranks, strict=True):
                self._fold_present(rank, each, tick.at_us)
            for flight in tick.flights:
                self._take_flight(self._rank(flight.rank, tick), flight)
        with Contained(failures, "reading the node and its GPUs"):
            readings.fold_node(node, tick, ranks, worked=sum([rank.work for rank in ranks]) > work)
        if tick.at_us - state.beat_us >= _BEAT_US - _JITTER_US // len(state.nodes) or (tick.end and self._ended()):
            with Contained(failures, "comparing the ranks"):
                self._beat()

    def _fold_facts(self, tick: Tick) -> None:
        for facts in tick.facts:
            self._rank(facts.rank, tick).facts = facts
            self._groups.learn(facts.groups)
        for stack in tick.stacks:
            incidents.remember(self._rank(stack.rank, tick), stack, tick.at_us)
        for lines in tick.lines:
            readings.fold_lines(self._rank(lines.rank, tick), lines)
        for profile in tick.profiles:
            self._rank(profile.rank, tick).profile = profile

    def snapshot(self, now_us: int | None = None) -> Snapshot:
        """`now_us` is for a live job, whose data grows stale when no tick comes."""
        whole, recent = self._periods or periods(self.state, self._ended_well())
        return take_snapshot(self.state, self._groups, whole, recent, tuple(self.incidents), now_us)

    def _rank(self, number: int, tick: Tick) -> RankState:
        rank = self.state.ranks.get(number)
        if rank is None:
            if all(number < other for other in self.state.ranks):
                self.state.step_times_us = []  # they are the lowest rank's
            rank = self.state.ranks[number] = RankState(RankFacts(number), tick.node)
            if self.state.job and self.state.job.source != "probe":
                rank.warm_up_us = 0  # the job had been running before it was seen
        return rank

    def _fold_spans(self, ranks: list[RankState], tick: Tick) -> None:
        timed: list[tuple[int, RankState, Span]] = []
        for rank, each in zip(ranks, tick.ranks, strict=True):
            end_us = tick.at_us - (each.now.for_us + sum(each.now.open_us) if each.now else 0)
            own, steps, batches = [], each.steps, each.batches  # absolute, so right across ticks that were lost
            for span in reversed(each.spans or self._cut_off(rank, each)):
                own.append((end_us, rank, span))
                end_us -= sum(span.us)
                steps -= span.steps
                batches -= span.batches
            rank.steps, rank.batches = steps, batches
            timed += reversed(own)
        # In order of time, a wait in one group is settled before the lateness that it causes in the next.
        timed.sort(key=itemgetter(0))
        self._fold_in_order(timed)

    def _fold_in_order(self, timed: list[tuple[int, RankState, Span]]) -> None:
        state, fold, report, arrive, on_span = self.state, spans.fold, self._report, self._syncs.arrive, self.on_span
        leader = state.ranks.get(0) or (state.ranks[min(state.ranks)] if timed else None)
        step_us = before = 0
        for end_us, rank, span in timed:
            if rank is leader:
                step_us, before = rank.step_us, rank.steps or rank.batches
                if span.steps and not rank.steps:  # until now, batches stood in for steps
                    state.step_times_us, before = [], span.steps
            if (leg := fold(rank, span, end_us, report)) is not None:
                arrive(rank.facts.rank, leg)
            if on_span is not None:
                on_span(rank, span, end_us, leg)
            if span.flags & codes.MERGED:
                state.overflows += 1
            if rank is leader and not rank.step_us and (count := (rank.steps or rank.batches) - before) > 0:
                state.step_times_us.append((step_us + sum(span.us)) // count)
            if state.standstill and (span.steps or span.batches or span.sync):
                self._end_standstill(rank, span)
        del state.step_times_us[:-_STEP_TIMES_KEPT]

    def _cut_off(self, rank: RankState, tick: RankTick) -> list[Span]:
        """The stall that a rank was in when it was killed, which no record of its own closes."""
        now = rank.now
        if tick.now is not None or now is None or not now.open_us or self.state.standstill is None:
            return []
        if rank.facts.clock == "estimate":  # the sampler closes it
            return []
        us = [0] * codes.PHASES
        us[codes.BLOCKED if rank.waiting else now.phase] = now.for_us
        flags = codes.UNFINISHED if rank.stream and rank.stream.busy and not rank.waiting else 0
        return [Span(tuple(us), loader=now.loader, worker=now.worker, flags=flags)]

    def _end_standstill(self, mover: RankState, span: Span) -> None:
        """NCCL's timeout frees the GPU of a rank before it ends the process, and that is no progress."""
        state, now = self.state, mover.now
        assert state.standstill is not None
        if span.steps or (span.batches and not mover.steps):
            state.stepped_us = state.at_us
        if now is not None and now.for_us >= state.standstill.threshold_us and not state.standstill.final:
            aborted = mover.waiting and self._groups.timed_out(mover.waiting.group, now.for_us + _BEAT_US)
            state.standstill = structs.replace(state.standstill, final=True) if aborted else None

    def _fold_present(self, rank: RankState, tick: RankTick, at_us: int) -> None:
        now = tick.now
        if now is None and tick.spans and rank.now and sum(sum(span.us) for span in tick.spans) < rank.now.for_us:
            self._fold_in_order([(at_us, rank, span) for span in self._cut_off(rank, tick)])
        moved = now is None or rank.now is None or now.for_us < rank.now.for_us or tick.spans
        if rank.flight and (moved or (tick.stream and not tick.stream.busy)):
            rank.flight = []
        rank.at_us, rank.now, rank.usage = at_us, now, tick.usage
        readings.fold_stream(rank, tick)
        rank.allocator_mb = tick.allocator_mb or rank.allocator_mb
        if now and (sync := now.sync) and sync.op not in codes.UNMATCHED_OPS:
            rank.entered[sync.group] = max(sync.seq, rank.entered.get(sync.group, 0))
        if tick.usage and (tick.usage.io_kb_s or 0) > readings.MOVING_KB_S:
            rank.moved_us[-1] = at_us
        for loader in tick.loaders:
            readings.fold_loader(rank, loader, at_us)
        readings.fold_memory(rank)

    def _take_flight(self, rank: RankState, flight: Flight) -> None:
        if rank.now and rank.now.for_us >= _FLIGHT_STALL_US:  # or the stall that it shows has ended since
            rank.flight, rank.flight_called_at = flight.pending, flight.called_at
        for sync in flight.pending:
            rank.entered[sync.group] = max(sync.seq, rank.entered.get(sync.group, 0))

    def _beat(self) -> None:
        """The work that looks at all ranks together, done once a second however many nodes tick."""
        state = self.state
        state.beat_us = state.at_us
        heard = self._heard()
        self._syncs.expire(heard)
        waits.update_waits(state, self._groups)
        waits.update_standstill(state, heard)
        if self._ended_well():
            state.standstill = None
        if state.at_us - state.mark_us >= _MARK_US and not self._ended() and self._enough_for_a_mark():
            state.mark_us = state.at_us
            for rank in state.ranks.values():
                rank.marks = [*rank.marks[-1:], copy_of(rank.tally)] if rank.marks else [Tally(), copy_of(rank.tally)]
        self._periods = periods(state, self._ended_well())
        whole = self._periods[0]
        for number, rank in state.ranks.items():
            history.extend(rank, whole.parts[number])
            tally = whole.tallies[number]
            for key in tally.loaders if len(tally.loaders) > 1 else ():
                loader = spans.loader_of(rank, key)
                loader.held_share = _hold(share_of_waits(tally, key), loader.held_share)
        state.held = [
            list(map(_hold, period.costs, helds))
            for period, helds in zip(self._periods, state.held or [each.costs for each in self._periods], strict=True)
        ]

    def _enough_for_a_mark(self) -> bool:
        rank = self.state.ranks[min(self.state.ranks)] if self.state.ranks else None
        if rank is None:
            return False
        mark = rank.marks[-1] if rank.marks else Tally()
        steps = max(rank.tally.steps - mark.steps, rank.tally.batches - mark.batches)
        return steps >= _MARK_STEPS or rank.facts.clock == "estimate"

    def _heard(self) -> set[int]:
        """The ranks that have more to report: they are not gone, and their node is not lost."""
        since_us = self.state.at_us - STALE_US
        return {
            number
            for number, rank in ({} if self._ended() else self.state.ranks).items()
            if rank.at_us >= since_us and not (rank.usage and rank.usage.state == "X")
        }

    def _ended(self) -> bool:
        return all(node.end for node in self.state.nodes.values())

    def _ended_well(self) -> bool:
        return all(node.end and node.end.exit_code == 0 for node in self.state.nodes.values())


def _keep(state: State, kept: deque[Incident], incident: Incident) -> None:
    state.incidents += 1
    kept.append(incident)


def _hold(share: float, held: float) -> float:
    """A share is held until it has clearly fallen, so that no finding flickers at a threshold."""
    return round(held if _BACKLASH * held < share < held else share, 4)
