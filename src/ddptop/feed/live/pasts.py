"""Starts a merge from what each node's collector remembers."""

import heapq
import time
from collections.abc import Iterator

from ...job.digest import Digest
from ...job.model import Model
from ...job.state import CACHE_VERSION, State
from ...job.totals import Incident
from ...node.protocol import Welcome
from ...recording.codec import Damaged, unpack
from .. import clocks
from ..merge import OTHER_VERSION, Checkpoint, Merge, from_the_middle, take_earlier_incidents, unpack_digest
from ..summaries import unpack_state

_AGREEMENT_US = 2_000_000  # a welcome may have taken this long to arrive
_DIGESTS_TO_ALIGN = 15


class Past:
    """One node's state at some moment, and its digests since, still packed. Raises Damaged."""

    def __init__(self, welcome: Welcome) -> None:
        if welcome.version != CACHE_VERSION:
            raise Damaged(OTHER_VERSION)
        self.state = unpack_state(welcome.state)
        self.incidents = unpack(welcome.incidents, list[Incident])
        self.packed = list(welcome.digests)
        self.attempt = unpack_digest(self.packed[-1]).attempt if self.packed else self.state.attempt
        offset_us = time.time_ns() // 1000 - welcome.now_us if welcome.now_us else 0
        self.offset_us = offset_us if abs(offset_us) > _AGREEMENT_US else 0  # until collectives tell better

    def add(self, packed: bytes, attempt: int) -> None:
        if attempt != self.attempt:
            self.state, self.incidents, self.packed, self.attempt = State(), [], [], attempt
        self.packed.append(packed)

    def digests(self, last: int | None = None) -> Iterator[Digest]:
        return map(unpack_digest, self.packed[-(last or len(self.packed)) :])


def merge_pasts(pasts: dict[str, Past]) -> Merge:
    offsets_us = {node: past.offset_us for node, past in pasts.items()}
    clocks.align({node: clocks.ends_of(past.digests(_DIGESTS_TO_ALIGN)) for node, past in pasts.items()}, offsets_us)
    attempt = max(past.attempt for past in pasts.values())
    starts_us = [past.state.at_us + offsets_us[node] for node, past in pasts.items() if past.state.at_us]
    if starts_us:
        states = {node: _state_at(past, max(starts_us) - offsets_us[node]) for node, past in pasts.items()}
        merge = from_the_middle({node: state for node, state in states.items() if state.at_us}, offsets_us, attempt)
        take_earlier_incidents(merge, {node: past.incidents for node, past in pasts.items()})
    else:
        merge = Merge(Checkpoint(State(attempt=attempt), offsets_us, {}))
    for digest in heapq.merge(*(past.digests() for past in pasts.values()), key=merge.aligned_us):
        merge.join(digest)
    return merge


def _state_at(past: Past, at_us: int) -> State:
    """The digests that this takes in leave the past."""
    model = Model(past.state)
    while past.packed and (digest := unpack_digest(past.packed[0])).at_us <= at_us:
        model.take_in(digest, 0)
        del past.packed[0]
    return model.state
