"""A node's part of the work: it folds a tick into its own ranks' states, and reduces their spans to a digest."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from ..stacks import bursts
from ..wire import codes
from ..wire.debug import Contained
from ..wire.pace import LASTING_US, SEEN_US
from ..wire.samples import Flight, RankTick, RegionTimes, Span, Tick
from . import busy_threads, exchanges, gpu_idle, hang_snapshot, incidents, loader_totals, readings, signs_of_life, spans
from . import rows as r
from .digest import NEW_KIND_OF_STEP, Digest
from .process_groups import Groups
from .state import RankState, State

OnSpan = Callable[[RankState, Span, int], None]

_FLIGHT_STALL_US = LASTING_US - SEEN_US  # the answer may be a tick ahead of the reading of the stall
_HELD_ROWS = 8192  # of one step


class Reduction:
    """Of one tick. The ranks that it tells of must be in the state already."""

    def __init__(self, state: State, groups: Groups, tick: Tick, on_span: OnSpan | None, in_full: bool) -> None:
        self.digest = Digest(tick.node, tick.at_us, tick.attempt, ranks_in(tick), end=tick.end)
        self.digest.interrupted = tick.interrupted
        self._state, self._tick, self._on_span, self._in_full = state, tick, on_span, in_full
        self._rows = bytearray()
        node, ranks = state.nodes[tick.node], [state.ranks[rank.rank] for rank in tick.ranks]
        state.set_up = state.set_up or tick.set_up
        node.gpus = {index: structs.replace(gpu) for index, gpu in node.gpus.items()}  # snapshots have the old ones
        state.claims.pop(tick.node, None)
        for number in self.digest.ranks:
            loader_totals.unshare(state.ranks[number])
        with Contained(state.failures, "reading facts and stacks"):
            self._fold_facts(groups)
        worked_us = [rank.worked_us for rank in ranks]
        with Contained(state.failures, "adding up time"):
            for rank, other in zip(ranks, tick.ranks, strict=True):
                gpu_idle.take_looks(rank, other, readings.own_reading(rank, node, tick))
                self._fold_spans(rank, other)
        self.digest.rows = [r.Block(bytes(self._rows))] if self._rows else []
        with Contained(state.failures, "following the ranks"):
            dumping = hang_snapshot.has_timed_out(state, groups, self.digest.ranks)
            for rank, other in zip(ranks, tick.ranks, strict=True):
                readings.fold_gpu_memory(rank, other, readings.own_reading(rank, node, tick))
                _fold_present(rank, replace(other, life=[]) if dumping else other, tick.at_us)
            for flight in tick.flights:
                _take_flight(state.ranks[flight.rank], flight, _FLIGHT_STALL_US * state.can.see_time)
            for loop_state in tick.standings:
                if (rank := state.ranks[loop_state.rank]).now and rank.now.for_us >= _FLIGHT_STALL_US:
                    rank.loop_state = loop_state
        with Contained(state.failures, "adding up stack samples"):
            sampled = {each.rank for kind in (tick.bursts, tick.lines, tick.sampled, tick.facts) for each in kind}
            for number in sampled | {each.rank for each in tick.ranks if each.host_lines}:
                readings.sum_up_samples(state.ranks[number])
        self.digest.is_stalled = any(rank.now is None or rank.now.for_us > SEEN_US for rank in ranks)
        with Contained(state.failures, "reading the node and its GPUs"):
            readings.fold_node(node, tick, ranks, worked=worked_us != [rank.worked_us for rank in ranks])

    def _fold_facts(self, groups: Groups) -> None:
        tick, ranks = self._tick, self._state.ranks
        for facts in tick.facts:
            ranks[facts.rank].facts = facts
            groups.learn(facts.groups)
        for stack in tick.stacks:
            incidents.remember(ranks[stack.rank], stack, tick.at_us)
        for burst in tick.bursts:
            rank = ranks[burst.rank]
            readings.fold_samples(
                rank, bursts.samples_of(burst, rank.pace, rank.facts.timed, rank.trains or rank.facts.has_optimizer)
            )
            busy_threads.fold_threads(rank, burst)
        for lines in tick.lines:
            readings.fold_samples(ranks[lines.rank], bursts.samples_of_lines(lines))
        for tree in tick.sampled:
            readings.fold_samples(ranks[tree.rank], bursts.samples_of_tree(tree))
        for profile in tick.profiles:
            ranks[profile.rank].profile = profile

    def _fold_spans(self, rank: RankState, tick: RankTick) -> None:
        digest, own = self.digest, [*tick.spans, *hang_snapshot.cut_off(self._state, rank, tick)]
        digest.stepped |= any(span.steps or (span.batches and not rank.steps) for span in tick.spans)
        digest.moves += hang_snapshot.moves_of(self._state, rank, tick)
        leads = tick.rank == digest.ranks[0]
        end_us = digest.at_us - (tick.now.for_us + sum(tick.now.open_us) if tick.now else 0)
        # The tick's counts are absolute, and so right across ticks that were lost.
        durations, steps, batches, *_ = zip(*own, strict=True) if own else ((), (), ())
        rank.steps, rank.batches = tick.steps - sum(steps), tick.batches - sum(batches)
        lengths_us = list(map(sum, durations))
        end_us -= sum(lengths_us)
        if tick.now is None and rank.now and rank.now.open_us:  # it ended at some time between the two ticks
            end_us = min(end_us, rank.at_us - rank.now.for_us - sum(rank.now.open_us))
        if not rank.began_us and (own or (tick.now and tick.now.open_us)):
            rank.began_us = end_us - rank.total_us  # format 1's totals have time, and no beginning
        is_large = (rank.facts.world_size or 0) >= exchanges.FROM_RANKS and not self._in_full
        for span, length_us in zip(own, lengths_us, strict=True):
            end_us += length_us
            if leads and span.steps and not rank.steps:
                digest.steps.append(NEW_KIND_OF_STEP)
            rank.step_items += span.items
            if (step_us := spans.fold(rank, span, end_us, digest.incidents.append)) is not None:
                digest.steps += [(step_us, rank.step_items)] * leads
                rank.step_items = 0
            if self._on_span is not None:
                self._on_span(rank, span, end_us)
            digest.overflows += bool(span.flags & codes.MERGED)
            if is_large and _exchanges(rank):
                if span.steps or len(rank.rows) > 8 * r.WIDTH * _HELD_ROWS:
                    self._pass_on_step(rank, rank.steps - span.steps)
            elif span.sync and len(span.stays_us) > 1:
                self._pass_on_stays((span.sync.group, span.sync.seq, span.calls), span.stays_us)
        if not (is_large and _exchanges(rank)):
            self._rows += rank.rows
            rank.rows = bytearray()
        elif tick.now is None or digest.end:
            self._pass_on_step(rank, rank.steps, r.UNSTEADY)
        rank.held_us = (
            np.frombuffer(bytes(rank.rows), "<i8").reshape(-1, r.WIDTH)[:, r.PHASES].sum(axis=0).tolist()
            if rank.rows
            else []
        )

    def _pass_on_step(self, rank: RankState, step: int, flags: int = 0) -> None:
        rows, stays = exchanges.reduced(np.frombuffer(rank.rows, "<i8").reshape(-1, r.WIDTH), step)
        rows[:, r.FLAGS] |= flags * (rows[:, r.GROUP] != 0)
        self._rows += rows.tobytes()
        rank.rows = bytearray()
        for key, stays_us in stays.items():
            self._pass_on_stays(key, stays_us)

    def _pass_on_stays(self, key: tuple[int, int, int], stays_us: Sequence[int]) -> None:
        self.digest.stays_us.append((*key, np.array(stays_us, "<i8").tobytes()))


def ranks_in(tick: Tick) -> list[int]:
    told = (tick.ranks, tick.facts, tick.stacks, tick.bursts, tick.lines, tick.sampled, tick.profiles, tick.flights)
    return sorted({each.rank for kind in (*told, tick.standings) for each in kind})


def _exchanges(rank: RankState) -> bool:
    return bool(rank.posted and (rank.steps or rank.facts.has_optimizer))


def _fold_present(rank: RankState, tick: RankTick, at_us: int) -> None:
    now = tick.now
    moved = now is None or rank.now is None or now.for_us < rank.now.for_us or tick.spans
    if rank.flight and (moved or (tick.stream and not tick.stream.busy)):
        rank.flight = []
    if moved:
        rank.loop_state = None
    rank.at_us, rank.now, rank.usage = at_us, now, tick.usage
    rank.volume, rank.alive_us = tick.volume or rank.volume, at_us if now else rank.alive_us
    if tick.death is not None:
        rank.death, rank.died_us = tick.death, at_us - tick.death.age_us
    rank.modules, rank.work = tick.modules or rank.modules, tick.work or rank.work
    rank.probe_share = rank.probe_share if tick.probe_share is None else tick.probe_share
    rank.activity = tick.activity or rank.activity
    rank.host_lines = tick.host_lines or rank.host_lines
    rank.items_per_step = tick.items_per_step or rank.items_per_step
    rank.padding = rank.padding if tick.padding is None else tick.padding
    rank.regions = RegionTimes(tick.regions.of_us, tick.regions.totals) if tick.regions else rank.regions
    readings.fold_stream(rank, tick)
    rank.allocator_mb = tick.allocator_mb or rank.allocator_mb
    for sync in [*tick.entered, now.sync] if now and now.sync else tick.entered:
        spans.enter(rank, sync)
    for loader in tick.loaders:
        loader_totals.fold_loader(rank, loader, at_us)
    readings.fold_resources(rank, tick)
    signs_of_life.fold(rank, tick)


def _take_flight(rank: RankState, flight: Flight, stall_us: int) -> None:
    if rank.now and rank.now.for_us >= stall_us:  # or the stall that it shows has ended since
        rank.flight, rank.flight_called_at = flight.pending, flight.called_at
    for sync in flight.pending:
        spans.enter(rank, sync)
