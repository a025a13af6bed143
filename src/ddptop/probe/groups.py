"""Names process groups and their collectives in a way that every rank agrees on."""

from __future__ import annotations

import weakref
import zlib
from collections import Counter
from typing import Any

import torch

from ..wire.codes import TAG_SHIFT
from ..wire.debug import ignoring
from ..wire.ranges import to_strided
from . import dense, devices, guard, private, stream_watch
from .cuda_clock import Capture, CudaClock
from .rank import rank

_DESTROYED_KEPT = 50
_TAGS = 1024
_Unfinished = tuple[int, int, str, int, list[tuple[str, int, str]]]  # group, seq, name, bytes, and the call's stack


class Group:
    def __init__(self, group: Any) -> None:
        members: list[int] = []
        self.name = self.backend = ""
        with ignoring(KeyError, ValueError, RuntimeError):  # made without torch.distributed's own functions
            self.name, self.backend = str(group.group_name), str(torch.distributed.get_backend_config(group))
            members = torch.distributed.get_process_group_ranks(group)
        if type(group) is not torch.distributed.ProcessGroup:
            guard.report(f"timing the collectives of {type(group).__name__}", "it is written in Python")
        self.members = members
        self.has_two_backends = len({each.partition(":")[2] for each in self.backend.split(",")}) > 1
        self.skew = 0  # gloo counts sends and receives, which only some ranks make
        self.side_seq = 0
        self.timed = 0  # of its sequence numbers
        self.untimed: int | None = None  # as of the last count
        self._messages: Counter[tuple[int, int, int]] = Counter()
        self._description = str(getattr(group, "group_desc", ""))
        self.counter = private.collective_counter(group) or (lambda group: int)  # which always gives 0
        self._timeout_s = private.timeout_s(group)
        self.key = self._register("")
        self._side_key = 0
        if "nccl" in self.backend and not self.has_two_backends:
            dense.state.may_be.add(self.key)

    def seq(self, group: Any) -> int:
        return self.counter(group)() - self.skew

    def number_message(self, op: int, peer: int, tag: int) -> int:
        """The number that the peer gives to the other half. Messages with one tag keep their order."""
        key = (op, peer, tag % _TAGS)
        self._messages[key] += 1
        return key[2] << TAG_SHIFT | self._messages[key]

    def note_untimed(self) -> None:
        if self.key and self.key not in rank.facts.setdefault("untimed", []):
            rank.facts["untimed"].append(self.key)
            rank.publish()

    def side_key(self) -> int:
        """A group with two backends numbers only the default one's collectives, so we count the rest."""
        self._side_key = self._side_key or self._register("+")
        return self._side_key

    def _register(self, suffix: str) -> int:
        if not self.members:
            return 0
        ranges, stride = to_strided(self.members)
        identity = f"{self.name}{suffix}{ranges}{stride}"
        _generations[identity] += 1  # names are used again after destroy_process_group()
        key = zlib.crc32(f"{identity}{_generations[identity]}".encode()) or 1
        facts = {"name": self.name, "ranks": ranges, "backend": self.backend, "timeout_s": self._timeout_s}
        facts["stride"] = stride
        facts["description"] = "" if self._description in ("undefined", "default_pg") else self._description
        alive = {each for group in _groups.copy().values() for each in (group.key, group._side_key)}
        recent = len(rank.facts["groups"]) - _DESTROYED_KEPT
        kept = [each for at, each in enumerate(rank.facts["groups"]) if at >= recent or each["key"] in alive]
        rank.facts["groups"] = [*kept, {"key": key, **facts}]
        rank.note_membership()
        return key


# By id, as a reference of ours would keep a destroyed group's threads and communicators alive.
_groups: dict[int, Group] = {}
_generations: Counter[str] = Counter()
largest_reduction = [0]  # in bytes, of the job's own


def install() -> None:
    rank.resets += [_groups.clear, _generations.clear]
    rank.requests.update(flight=_unfinished, dump=_write_dump)


def known(group: Any) -> Group:
    found = _groups.get(id(group))
    if found is None:
        found = _groups[id(group)] = Group(group)
        weakref.finalize(group, _groups.pop, id(group), None).atexit = False
    return found


def key_of(group: Any) -> int:
    """0 unless the training thread has met it."""
    return found.key if (found := _groups.get(id(group))) else 0


def count_untimed(steps: int) -> None:
    """Find the groups whose sequence numbers have outrun the timed calls, in the steps since the last count."""
    for process_group in private.process_groups():
        group = known(process_group)
        before, group.untimed = group.untimed, group.seq(process_group) - group.timed
        if before is not None and group.untimed - before >= max(3, steps // 2):
            group.note_untimed()


def _write_dump(request: dict[str, Any]) -> None:
    with stream_watch.position(), devices.on_own_device():
        nccl = any("nccl" in group.backend for group in _groups.copy().values())
        dump = None if Capture.depth else private.flight_dump(nccl)
    with ignoring(OSError):
        if dump is not None:
            with open(request["path"], "wb") as file:
                file.write(dump)


def _unfinished(request: object) -> list[_Unfinished] | None:
    """The oldest unfinished collective of each group. A dump holds the GIL, so this is for stalls only."""
    oldest: dict[str, _Unfinished] = {}
    groups = {group.name: group for group in _groups.copy().values()}
    with stream_watch.position() as at, devices.on_own_device():
        if Capture.depth:  # NCCL's dump queries CUDA events
            return None
        backends = {"nccl" if "nccl" in group.backend else "gloo" for group in groups.values()}
        entries = [entry for backend in backends for entry in private.unfinished_collectives(backend)]
    sizes = rank.clock.counted_bytes() if isinstance(rank.clock, CudaClock) else {}
    for entry in entries:
        group = groups.get(entry["process_group"][0])
        if group is None or entry.get("is_p2p"):
            continue
        if at is None or stream_watch.may_hold_up(at, group.key, entry["time_created_ns"]):
            frames = [(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())[:60]]
            seq = entry["collective_seq_id"] - group.skew
            name, nbytes = entry["profiling_name"], sizes.get((group.key, seq), 0)
            oldest.setdefault(group.name, (group.key, seq, name, nbytes, [] if oldest else frames))
    return list(oldest.values())
