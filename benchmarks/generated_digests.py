"""The digests of a generated mesh of any size, as its collectors would pass them on.

One machine cannot do the work of a thousand nodes. So a few replicas of the model go through the collector's own
recorder, and all others are copies of the healthy ones with their ranks and groups renumbered.
"""

import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
from generated_job import RANKS_PER_NODE, START_US, GeneratedNode, moved_group, with_details

from ddptop.feed.merge import unpack_digest
from ddptop.feed.recorder.recorder import Recorder
from ddptop.findings.diagnose import diagnose
from ddptop.job import rows as r
from ddptop.job.digest import KINDS, Digest
from ddptop.job.model import Model
from ddptop.recording import layout, segment
from ddptop.recording.appender import Appender
from ddptop.recording.codec import encode, pack
from ddptop.wire.samples import Sync

HUNG_RANK = 3
_MADE_NODES = 8  # at least, of healthy replicas

Sent = list[tuple[int, bytes]]  # when, and the packed digest


@dataclass(frozen=True)
class Mesh:
    """One rank is slow. It trains for `seconds`, and then ends, or hangs for `hung_s`."""

    nodes: int
    stages: int
    seconds: int
    hung_s: int = 0

    @property
    def slow_rank(self) -> int:
        return self.nodes * RANKS_PER_NODE * 3 // 4 + 5

    @property
    def hung_at_us(self) -> int:
        """The ranks' last progress, on average."""
        return START_US + self.seconds * 1_000_000 - 500_000

    def node(self, index: int) -> GeneratedNode:
        return GeneratedNode(index, self.nodes, self.slow_rank, mesh=True, stages=self.stages)

    def digests(self) -> list[Sent]:
        """By node."""
        with multiprocessing.get_context("fork").Pool() as pool:
            made = [index for index in range(self.nodes) if self._original(index) == index]
            sent = dict(zip(made, pool.map(self._make, made, chunksize=1), strict=True))
            return pool.starmap(self._copy, [(index, sent[self._original(index)]) for index in range(self.nodes)])

    def _original(self, index: int) -> int:
        replica, stage = divmod(index, self.stages)
        slow = self.slow_rank // RANKS_PER_NODE // self.stages
        healthy = 1 + (replica - 1) % max(2, _MADE_NODES // self.stages)
        return index if replica in (0, slow) or healthy == slow else healthy * self.stages + stage

    def _make(self, index: int) -> Sent:
        node, recorder = self.node(index), Recorder(None, Model())
        start_us = START_US + index * 381_966 % 1_000_000  # each node has its own phase in the second
        ticks = node.ticks(None if self.hung_s else self.seconds, start_us)
        hung = islice(node.hang(HUNG_RANK, start_us + (self.seconds - 1) * 1_000_000), self.hung_s)
        sent, claims = [], frozenset[str]()
        for second, tick in enumerate(chain(islice(ticks, self.seconds), hung)):
            sent.append((tick.at_us, recorder.take(with_details(tick, second), claims=claims)))
            claims = diagnose(recorder.model.snapshot()).claims
        assert not recorder.model.state.failures, recorder.model.state.failures
        return [each for each in sent if each[1]]

    def _copy(self, index: int, original: Sent) -> Sent:
        if not (by := (index - self._original(index)) * RANKS_PER_NODE):
            return original
        node = self.node(index)
        return [(at_us, pack(_renumbered(unpack_digest(packed), node, by))) for at_us, packed in original]


def _renumbered(digest: Digest, node: GeneratedNode, by: int) -> Digest:
    def sync(old: Sync) -> Sync:
        return old._replace(group=moved_group(old.group, by), seq=old.seq + by * bool(old.message))

    digest.node, digest.ranks = node.name, [rank + by for rank in digest.ranks]
    digest.stays_us = [(moved_group(group, by), *rest) for group, *rest in digest.stays_us]
    digest.ends = [(moved_group(group, by), *rest) for group, *rest in digest.ends]
    if digest.rows:
        rows = r.columns_of(digest.rows)
        rows[r.RANK] += by
        rows[r.GROUP] = moved_group(rows[r.GROUP], by)
        for peer in (r.LOW_PEER, r.HIGH_PEER):
            rows[peer][rows[r.OP] == r.OPS[r.EXCHANGE]] += by
        digest.rows = [r.packed(rows)]
    changes: dict[str, Any] = {
        "node": lambda names: [node.name] * len(names),
        "facts": lambda _: node.facts,
        "now": lambda nows: [now._replace(sync=now.sync and sync(now.sync)) for now in nows],
        "entered": lambda every: [{moved_group(key, by): seq for key, seq in own.items()} for own in every],
        "posted": lambda every: [
            {(moved_group(key[0], by), key[1] + by, *key[2:]): count for key, count in own.items()} for own in every
        ],
        "upstream": lambda ranks: [None if rank is None else rank + by for rank in ranks],
        "node_state": node.adopted,
    }
    for name in changes.keys() & digest.changes.keys():
        digest.changes[name] = msgspec.Raw(
            encode(changes[name](msgspec.msgpack.decode(digest.changes[name], type=KINDS[name])))
        )
    return digest


class NodeFiles:
    """A node's digests in a recording. It has one tick, as a reader needs those only where digests are missing."""

    def __init__(self, folder: Path, node: GeneratedNode, first_us: int) -> None:
        place, header = (
            layout.node_folder(folder, 0, layout.file_stem(node.name)),
            segment.Header(node.name, 0, "generated"),
        )
        tick = next(node.ticks())
        tick.at_us, self._after_us = first_us, 0
        Appender(place, layout.LIVE, first_us, header).append(
            segment.Chunk(segment.TICKS, first_us, first_us, pack([tick]))
        )
        self._file = Appender(place, layout.DIGESTS, first_us, header)

    def append(self, at_us: int, packed: bytes) -> None:
        self._file.append(segment.Chunk(segment.DIGEST, self._after_us, at_us, packed))
        self._after_us = at_us


def in_order(every: list[Sent]) -> Iterator[tuple[int, int, bytes]]:
    """When, which node, and the digest."""
    return iter(sorted((at_us, index, packed) for index, sent in enumerate(every) for at_us, packed in sent))
