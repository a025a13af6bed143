"""The job's process groups, gathered from the ranks' facts."""

from collections.abc import Iterable

from ..wire.samples import Group

_MAX_RANKS = 1 << 20
_NEAR_THE_TIMEOUT = 0.75


class Groups:
    def __init__(self) -> None:
        self.by_key: dict[int, Group] = {}
        self.members_by_key: dict[int, list[int]] = {}
        self._sets: dict[int, frozenset[int]] = {}

    def learn(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if group.key not in self.by_key and all(0 <= a <= b < _MAX_RANKS for a, b in group.ranks):
                self.by_key[group.key] = group
                self.members_by_key[group.key] = group.members

    def members(self, key: int) -> list[int]:
        return self.members_by_key.get(key, [])

    def member_set(self, key: int) -> frozenset[int]:
        if key in self.members_by_key and key not in self._sets:
            self._sets[key] = frozenset(self.members_by_key[key])
        return self._sets.get(key, frozenset())

    def timed_out(self, key: int, waited_us: int) -> bool:
        """Whether a wait so long may have been ended by the group's timeout, which counts from the host's launch."""
        group = self.by_key.get(key)
        return (
            group is not None and group.timeout_s is not None and waited_us > _NEAR_THE_TIMEOUT * 1e6 * group.timeout_s
        )
