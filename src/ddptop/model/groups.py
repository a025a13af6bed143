"""The job's process groups, gathered from the ranks' facts."""

from __future__ import annotations

from collections.abc import Iterable

from ..wire.ranges import from_ranges
from ..wire.samples import Group

_MAX_RANKS = 1 << 20


class Groups:
    def __init__(self) -> None:
        self.by_key: dict[int, Group] = {}
        self._members: dict[int, list[int]] = {}

    def learn(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if group.key not in self.by_key and all(0 <= a <= b < _MAX_RANKS for a, b in group.ranks):
                self.by_key[group.key] = group
                self._members[group.key] = from_ranges(group.ranks)

    def members(self, key: int) -> list[int]:
        return self._members.get(key, [])
