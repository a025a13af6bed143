"""How often each kind of work is done, by the number of ranks. docs/contributing/architecture.md has the table."""

from .exchanges import FROM_RANKS
from .state import State
from .step_sample import ROWS

_MANY, _LARGE, _HUGE = 1024, 2048, 4096
_RANKS_FOR_A_SECOND, _SLOWEST_S = 128, 30


def beat_s(ranks: int, is_urgent: bool = False) -> int:
    return 1 if ranks < _MANY else 2 if ranks < _HUGE or is_urgent else 4


def digest_s(ranks: int) -> int:
    """While they move. In a stall a digest is small, and comes each second."""
    return 1 if ranks < _LARGE else 2


def routine_s(ranks: int) -> int:
    """Between a node's readings of memory, GPUs and workers, unless they are asked for or something has happened."""
    return 1 if ranks < FROM_RANKS else min(ranks // _RANKS_FOR_A_SECOND, _SLOWEST_S)


def checkpoint_s(ranks: int) -> int:
    return 30 * min(1 + ranks // _HUGE, 4)


def is_large(ranks: int, new_rows: int = 0) -> bool:
    """Whether to replay a sample of its steps."""
    return ranks >= _LARGE or (ranks >= _RANKS_FOR_A_SECOND and new_rows > ROWS)


def size_of(state: State) -> int:
    """Of the whole job, from a node's own state."""
    return max([len(state.ranks), *(rank.facts.world_size or 0 for rank in state.ranks.values())])


def is_bulk(state: State) -> bool:
    return routine_s(size_of(state)) > 1
