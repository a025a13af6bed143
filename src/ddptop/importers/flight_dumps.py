"""A folder of flight-recorder dumps as one tick: how each rank of a stalled job stood when they were written."""

from __future__ import annotations

import io
import json
import pickle
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from ..wire import codes
from ..wire.debug import ignoring
from ..wire.errors import UserError
from ..wire.frames import is_installed, op_of, own_frame
from ..wire.ranges import to_ranges
from ..wire.samples import Flight, Frame, Group, JobFacts, Now, RankFacts, RankTick, Sync, Tick
from ..wire.text import printable

_LIMIT_MB = 128
_MOST_RANKS = 1 << 17
_SIGNS = (b"pg_config", b"collective_seq_id")
_NO_NAMES = ("undefined", "default_pg")
_PEEK_BYTES = 1 << 16
_RANK = re.compile(r"(\d{1,6})(\.[A-Za-z]+)*$")
_PEER = re.compile(r"(?:->|<-)(\d+)")


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: int
    pg_id: int | None = None
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    frames: list[_Frame] = []


class _Config(msgspec.Struct):
    ranks: str | list[int]
    desc: str = ""


class _Status(msgspec.Struct):
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}
    entries: list[_Entry] = []


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only plain data is read")


def dumps_in(paths: Sequence[Path]) -> list[Path]:
    """Empty unless some file shows itself to be one. Others of the same name but for the rank are taken to be too."""
    files = [each for path in paths for each in (sorted(path.glob("*")) if path.is_dir() else [path]) if each.is_file()]
    stems = {_RANK.sub("", each.name) for each in files if _is_dump(each)}
    return [each for each in files if _RANK.sub("", each.name) in stems]


def _is_dump(path: Path) -> bool:
    with ignoring(OSError), open(path, "rb") as file:
        head = file.read(_PEEK_BYTES)
        return any(sign in head for sign in _SIGNS) and b"traceEvents" not in head and b"schemaVersion" not in head
    return False


def read_dumps(files: Sequence[Path]) -> list[Tick]:
    job = JobFacts(printable(files[0].resolve().parent.name), source="dumps")
    tick = Tick("dumps", max(each.stat().st_mtime_ns for each in files) // 1000 or 10**7, job=job)
    dumps: dict[int, _Dump] = {}
    configs: dict[str, tuple[list[int], str]] = {}
    for path in files:
        number = _rank_of(path, dumps)
        try:
            dump = _read(path)
            configs |= {name: (_members(each), each.desc) for name, each in dump.pg_config.items()}
        except Exception as error:  # noqa: BLE001 - a damaged pickle can raise anything
            problem = printable(f"{path.name} is no readable flight-recorder dump ({str(error)[:120] or 'cut short'})")
            tick.notices[f"dump {number}"] = f"{problem}, so rank {number} is out of view. Copy it again."
        else:
            dumps[number] = dump
    if not dumps:
        raise UserError(next(iter(tick.notices.values())))
    world = 1 + max([*dumps, *(max(members, default=0) for members, _ in configs.values())])
    groups = _groups(dumps, configs, world)
    for number, dump in sorted(dumps.items()):
        tick.facts.append(
            RankFacts(number, world_size=world, groups=[each for each in groups.values() if number in each.members])
        )
        _add_rank(tick, number, dump, groups)
    return [tick]


def _groups(dumps: dict[int, _Dump], configs: dict[str, tuple[list[int], str]], world: int) -> dict[str, Group]:
    """Gloo's dumps do not list a group's ranks by its name, so there they are those that have used it."""
    used: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for number, dump in dumps.items():
        for entry in dump.entries:
            used[entry.process_group].add(number)
    known = {name: (range(world) if about == "default_pg" else ranks, about) for (name, about), ranks in used.items()}
    listed = {name: each for name, each in configs.items() if name and each[0]}
    return {
        name: Group(
            key, printable(name), to_ranges(ranks), description=printable(about)[:60] * (about not in _NO_NAMES)
        )
        for key, (name, (ranks, about)) in enumerate({**known, **listed}.items(), 1)
    }


def _rank_of(path: Path, taken: Container[int]) -> int:
    if (found := _RANK.search(path.name)) is None:
        raise UserError(f"{printable(str(path))}: a dump's name must end in its rank, as torch writes it. Rename it.")
    if int(found[1]) in taken:
        raise UserError(f"{printable(str(path))}: rank {found[1]} has two dumps. Give those of one run, in one format.")
    return int(found[1])


def _read(path: Path) -> _Dump:
    if path.stat().st_size > _LIMIT_MB << 20:
        raise ValueError(f"it is over {_LIMIT_MB} MiB, which is the limit")
    data = path.read_bytes()
    plain = _PlainUnpickler(io.BytesIO(data)).load() if data[:1] == b"\x80" else json.loads(data)
    return msgspec.convert(plain, _Dump, strict=False)


def _members(config: _Config) -> list[int]:
    ranks = msgspec.json.decode(config.ranks, type=list[int]) if isinstance(config.ranks, str) else config.ranks
    if ranks and not 0 <= min(ranks) <= max(ranks) < _MOST_RANKS:
        raise ValueError("a group has ranks that no job has")
    return ranks


def _add_rank(tick: Tick, number: int, dump: _Dump, groups: dict[str, Group]) -> None:
    entered: dict[int, Sync] = {}
    oldest: dict[int, tuple[Sync, _Entry]] = {}
    messages: list[tuple[Sync, _Entry]] = []
    for entry in dump.entries:
        group = groups[entry.process_group[0]]
        sync = Sync(group.key, entry.collective_seq_id, op_of(entry.profiling_name))
        pending = not entry.retired and entry.state != "completed"
        if entry.is_p2p:
            peer, members = _PEER.search(entry.profiling_name), group.members
            if pending and peer and int(peer[1]) < len(members):
                messages.append((sync._replace(seq=members[int(peer[1])]), entry))
            continue
        entered[group.key] = sync
        # NCCL never retires the parts of a coalesced call.
        if pending and sync.seq > dump.pg_status.get(str(entry.pg_id), _Status()).last_completed_collective:
            oldest.setdefault(group.key, (sync, entry))
    first = next(iter([*oldest.values(), *messages]), None)
    now = Now(codes.BLOCKED, 0, (), first[0]) if first else Now(codes.HOST, 0)
    frames = [
        Frame(printable(each.filename), each.line, printable(each.name), not is_installed(each.filename))
        for each in (first[1].frames if first else ())
    ]
    tick.ranks.append(RankTick(number, now=now, entered=list(entered.values())))
    tick.flights.append(Flight(number, [sync for sync, _ in oldest.values()], own_frame(frames)))
