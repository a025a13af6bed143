"""A large job's bulky readings stay packed, as their node sent them, until a rule or a screen asks for them."""

import zlib
from functools import lru_cache
from typing import Any

import msgspec

from . import shifting
from .state import RankState, Unread

NAMES = ("series", "modules", "regions", "host_lines", "stack_profile")
_MAX_BYTES = 16 << 20
_KINDS = {each.name: list[each.type] for each in msgspec.structs.fields(RankState) if each.name in NAMES}  # type: ignore[name-defined]


class Details(msgspec.Struct, frozen=True, gc=False):
    """Of one rank."""

    read: tuple[Any, ...]  # by NAMES
    unread: Unread | None = None  # and newer
    number: int = 0

    def get(self, name: str) -> Any:
        if (unread := self.unread) is None or name not in unread.fields or self.number not in unread.ranks:
            return self.read[NAMES.index(name)]
        return _decoded(name, unread.fields[name], unread.offset_us)[unread.ranks.index(self.number)]


@lru_cache(maxsize=64)
def _decoded(name: str, data: bytes, offset_us: int) -> list[Any]:
    values: list[Any] = msgspec.msgpack.decode(zlib.decompressobj().decompress(data, _MAX_BYTES), type=_KINDS[name])
    shift = shifting.OF_RANKS.get(name) if offset_us else None
    return [shift(value, offset_us) for value in values] if shift else values
