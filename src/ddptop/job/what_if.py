"""Runs the graph again with other durations, many versions at once, to see what each cause cost.

A row ends when its own work is done and every member of its operation has launched it, and the transfer is over.
So a second that two ranks lose side by side counts once, and slack absorbs what it can.
"""

import numpy as np

from ..wire import codes
from . import rows as r
from .arrays import Floats, Ints, Mask, numbered, position, quantile
from .matching import Graph

_ONE_WAY = codes.ROOTED_OPS | {"send"}  # these may end before a peer has come
_SLACK_US = 1000
_LONG_US = 50_000
_FAR_SLOWER = 3  # times the quickest like transfer
_FAR_LONGER = 2  # times the wait that was measured
_NO_GAIN = 0.25  # of the time that was taken out


def blocking(graph: Graph) -> Mask:
    """The rows of operations that all members launch and wait for at once, and so leave together."""
    plain = (
        graph.tied & graph.launches & ~(graph.message | graph.exchange) & ~r.is_one_of(graph.rows[:, r.OP], _ONE_WAY)
    )
    return ~graph.in_any_member(~plain | r.flagged(graph.rows, r.JOINED))


def replay(graph: Graph, own_us: Floats, comm_us: Floats) -> Floats:
    """Each row's wait for its peers, with a column for each version. The first must be the run as it was."""
    in_step = np.flatnonzero(follows(graph, blocking(graph)))  # most are, and these need no walk
    waits_us = np.zeros_like(own_us)
    slowest_us = np.zeros((graph.ops, own_us.shape[1]))
    _raise(slowest_us, graph.op[in_step], own_us[in_step])
    waits_us[in_step] = slowest_us[graph.op[in_step]] - own_us[in_step]
    crossing = (graph.launches | graph.tied) & graph.in_any_member(graph.tied)
    crossing[in_step] = False
    if len(nodes := np.flatnonzero(crossing)):
        waits_us[nodes] = _walk(graph, nodes, arrivals(graph, own_us, waits_us + comm_us)[nodes])
    return waits_us


def slow_transfers(graph: Graph) -> Floats:
    """By how much each row's transfer took longer than the same one did in the quickest of the like groups."""
    together = blocking(graph)
    kind = numbered(*graph.rows[:, [r.OP, r.SEQ, r.NBYTES]].T, graph.members, np.where(together, -1, graph.op))
    return np.where(together, graph.comm_us - quantile(kind, graph.comm_us, 0), 0.0)


def unseen_waits(graph: Graph, own_us: Floats, slow_us: Floats) -> Floats:
    """The part of each transfer in which all members were waiting for something that is not in the graph.

    Such a transfer is far slower than its like, and yet the run is no shorter without that.
    """
    excess_us = np.where(slow_us > _FAR_SLOWER * (graph.comm_us - slow_us) + _LONG_US, slow_us, 0.0)
    if not excess_us.any():
        return excess_us
    both_us, comm_us = np.column_stack([own_us, own_us]), np.column_stack([graph.comm_us, graph.comm_us - excess_us])
    as_run_us, without_us = arrivals(graph, both_us, replay(graph, both_us, comm_us) + comm_us).max(axis=0)
    return excess_us * bool(as_run_us - without_us < _NO_GAIN * np.bincount(graph.rank, excess_us).max())


def arrivals(graph: Graph, own_us: Floats, blocked_us: Floats) -> Floats:
    """When each row's own work ends, from its rank's first row on."""
    ends_us = np.cumsum(own_us + blocked_us, axis=0)
    first = np.arange(len(own_us)) - position(np.diff(graph.rank, prepend=-1) != 0)
    found: Floats = ends_us - blocked_us - (ends_us - own_us - blocked_us)[first]
    return found


def follows(graph: Graph, among: Mask) -> Mask:
    """The rows of operations whose members have all just left one together, both being among these."""
    before = np.roll(graph.op, 1)
    any_before = np.zeros(graph.ops, np.int64)
    any_before[graph.op] = before
    alike = among & np.roll(among, 1) & (np.diff(graph.rank, prepend=-1) == 0) & (before == any_before[graph.op])
    return ~graph.in_any_member(~alike)


def _walk(graph: Graph, nodes: Ints, times_us: Floats) -> Floats:
    """Moves all ranks on together, each as far as the others allow. `times_us` leave out the waits found here."""
    kind, end_us, op, launches = (
        graph.rows[nodes, r.OP],
        graph.rows[nodes, r.END_US],
        graph.op[nodes],
        graph.launches[nodes],
    )
    needs = np.where(graph.tied[nodes], op, graph.ops)  # the extra operation is always ready
    missing = np.bincount(op[launches], minlength=graph.ops + 1)
    ready_us = np.full((graph.ops + 1, times_us.shape[1]), -np.inf)
    waited_us = graph.rows[graph.closer[nodes], r.WAIT_US]
    # One that would wait far longer here than it did has shown that it does not wait for all.
    limit_us = np.where(r.is_one_of(kind, _ONE_WAY), _FAR_LONGER * waited_us + _SLACK_US, np.inf)
    goes_on = np.diff(graph.rank[nodes], append=-1) == 0
    gaps_us, waits_us = np.diff(times_us, axis=0), np.zeros_like(times_us)
    standing = arriving = np.flatnonzero(np.diff(graph.rank[nodes], prepend=-1))
    while len(standing):
        launching = arriving[launches[arriving]]
        _raise(ready_us, op[launching], times_us[launching])
        np.subtract.at(missing, op[launching], 1)
        free = missing[needs[standing]] == 0
        if not free.any():  # a circle, so one of these edges is none
            free = limit_us[standing] <= (_FAR_LONGER + 1) * _SLACK_US
            free[end_us[standing].argmin()] |= not free.any()
        going = standing[free]
        wait_us = np.maximum(ready_us[needs[going]] - times_us[going], 0)
        if (untied := wait_us[:, 0] > limit_us[going]).any():
            wait_us[untied] = np.minimum(wait_us[untied], waited_us[going[untied], None])
        waits_us[going] = wait_us
        going = going[goes_on[going]]
        arriving = going + 1
        times_us[arriving] = times_us[going] + waits_us[going] + gaps_us[going]
        standing = np.concatenate([standing[~free], arriving])
    return waits_us


def _raise(table: Floats, index: Ints, values: Floats) -> None:
    width = table.shape[1]
    np.maximum.at(table.reshape(-1), (index[:, None] * width + np.arange(width)).ravel(), values.ravel())
