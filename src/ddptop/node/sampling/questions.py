"""What the collector asks of the probe's thread, and the answers as samples."""

from typing import TypeVar

import msgspec

from ...stacks.source_files import RawFrame
from ...wire.debug import dropped
from ...wire.frames import op_of, own_frame
from ...wire.samples import Flight, LoopState, Method, Sync
from ...wire.text import printable
from ..deaths import cleaned
from ..probed import ProbedRank
from ..process import Process

T = TypeVar("T")


def answer(process: Process, op: str, kind: type[T], timeout_s: float = 1) -> T | None:
    try:
        return msgspec.convert(process.ask(op, timeout_s), kind, str_keys=True)
    except msgspec.ValidationError:
        dropped()
        return None


def stack(process: Process) -> list[RawFrame]:
    return answer(process, "stack", list[RawFrame]) or []


def other_threads(process: Process) -> list[list[RawFrame]]:
    return answer(process, "threads", list[list[RawFrame]]) or []


def positions(rank: ProbedRank) -> dict[int, tuple[int, int]]:
    """The pass and batch of each loader that has no workers, and is being iterated over."""
    has_any = any(loader.num_workers == 0 for loader in rank.facts.loaders)
    return (has_any and answer(rank, "positions", dict[int, tuple[int, int]])) or {}


def methods(process: Process, loaders: list[int]) -> dict[int, list[Method]]:
    """Of these loaders' datasets. A worker knows only its own, and not its number."""
    if set(loaders) - process.methods.keys() and (told := answer(process, "methods", dict[int, list[Method]])):
        process.methods.update({loaders[0] if key < 0 else key: own for key, own in told.items()})
    return {loader: process.methods.get(loader, []) for loader in loaders}


def flight(number: int, rank: ProbedRank) -> Flight | None:
    since_ns, entries = rank.since_ns, answer(rank, "flight", list[tuple[int, int, str, int, list[RawFrame]]], 2)
    if entries is None or since_ns is None or not rank.is_still(since_ns):
        return None
    called_at = own_frame(rank.sources.stack(entries[0][-1])) if entries else None
    return Flight(number, [Sync(group, seq, op_of(name), nbytes) for group, seq, name, nbytes, _ in entries], called_at)


def loop_state(number: int, rank: ProbedRank) -> LoopState | None:
    since_ns, told = rank.since_ns, rank.ask("standing", 2)
    if not isinstance(told, dict) or since_ns is None or not rank.is_still(since_ns):
        return None
    frames = rank.sources.frames(msgspec.convert(told.get("stack"), list[RawFrame]))
    found = msgspec.convert({**told, "rank": number}, LoopState)
    found.handling = found.handling and cleaned(found.handling, rank.sources)
    found.unused = [printable(name)[:120] for name in found.unused]
    if (used_at := rank.sources.placed(found.unused_at)) is not None:
        found.unused_at = rank.loop.condition_around([used_at]) or used_at
    found.loops, found.loops_left, found.leaves_at = rank.loop.loops_left(frames)
    found.skips_at, found.condition_at = rank.loop.skips_at(), rank.loop.condition_around(frames)
    return found
