"""Two runs side by side, and whether they differ by more than they vary within themselves.

Steps that follow each other are alike, so their spread would understate the noise. Each run is cut into
a few blocks of time instead, and the blocks' means give Welch's 95% interval for the change.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ..findings.diagnose import Diagnosis
from ..model.snapshot import Snapshot
from ..model.tally import Parts
from . import diff_inside, report, units

BLOCKS = 10
WARM_STEPS = 3
_MIN_BLOCKS = 3
_NAMES = ("step", *Parts._fields)
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)


class _Block(NamedTuple):
    steps: int
    us: float


class _Estimate(NamedTuple):
    mean_us: float
    variance: float | None  # of the mean
    blocks: int


@dataclass(frozen=True)
class Run:
    final: Diagnosis
    moments: Sequence[Snapshot]  # from the end of its warm-up to its end

    def estimate(self, name: str) -> _Estimate | None:
        blocks = self._blocks(name)
        if len(blocks) >= _MIN_BLOCKS:
            return _estimate(blocks)
        snapshot = self.final.snapshot
        if not snapshot.steps:
            return None
        # Too short for blocks of time: take the whole run, and blocks of its last steps for the noise.
        times_us = snapshot.step_times_us[2:] if name == "step" else []
        size = max(2, len(times_us) // BLOCKS)
        blocks = [_Block(size, sum(times_us[at : at + size])) for at in range(0, len(times_us) - size + 1, size)]
        variance = _estimate(blocks).variance if len(blocks) >= _MIN_BLOCKS else None
        return _Estimate(_mean_us(snapshot, name) / snapshot.steps, variance, len(blocks))

    def _blocks(self, name: str) -> list[_Block]:
        edges: dict[int, float] = {}
        for moment in self.moments:  # a block with no step joins the one before
            edges[moment.steps] = _mean_us(moment, name)
        return [_Block(b - a, edges[b] - edges[a]) for a, b in pairwise(sorted(edges))]


def _mean_us(snapshot: Snapshot, name: str) -> float:
    parts = snapshot.whole.parts.values()
    return sum(each.total if name == "step" else getattr(each, name) for each in parts) / max(1, len(parts))


def _estimate(blocks: list[_Block]) -> _Estimate:
    steps, count = sum(block.steps for block in blocks), len(blocks)
    mean_us = max(0.0, sum(block.us for block in blocks) / steps)
    scatter = sum((block.us - mean_us * block.steps) ** 2 for block in blocks)
    return _Estimate(mean_us, scatter * count / (count - 1) / steps**2, count)


def _noise_us(before: _Estimate, after: _Estimate) -> float | None:
    if before.variance is None or after.variance is None:
        return None
    total = before.variance + after.variance
    if not total:
        return 0.0
    freedom = total**2 / (before.variance**2 / (before.blocks - 1) + after.variance**2 / (after.blocks - 1))
    return _T_95[min(len(_T_95), max(1, int(freedom))) - 1] * math.sqrt(total)


def _change(before: _Estimate | None, after: _Estimate | None) -> dict[str, Any]:
    change_us = after.mean_us - before.mean_us if before and after else None
    noise_us = _noise_us(before, after) if before and after else None
    figures = {
        "before_ms": before and before.mean_us,
        "after_ms": after and after.mean_us,
        "change_ms": change_us,
        "noise_ms": noise_us,
    }
    return {
        **{name: None if us is None else round(us / 1000, 3) for name, us in figures.items()},
        "change": round(change_us / before.mean_us, 4) if before and before.mean_us and change_us is not None else None,
        "beyond_noise": None if change_us is None or noise_us is None else abs(change_us) > noise_us,
    }


def compare(before: Run, after: Run) -> dict[str, Any]:
    changes = {name: _change(before.estimate(name), after.estimate(name)) for name in _NAMES}
    step = changes.pop("step")
    earlier, later = (
        {each.name: each for each in reversed(run.final.findings) if each.reaches("warning")} for run in (before, after)
    )
    return {
        "schema": report.SCHEMA,
        "before": _describe(before),
        "after": _describe(after),
        "verdict": {None: "unknown", False: "same", True: "faster" if (step["change_ms"] or 0) < 0 else "slower"}[
            step["beyond_noise"]
        ],
        "step": step,
        "parts": changes,
        **diff_inside.changes(before.final.snapshot, after.final.snapshot),
        "findings": {
            "gone": [report.finding(each) for name, each in earlier.items() if name not in later],
            "new": [report.finding(each) for name, each in later.items() if name not in earlier],
            "kept": [report.finding(each) for name, each in later.items() if name in earlier],
        },
    }


def _describe(run: Run) -> dict[str, Any]:
    snapshot = run.final.snapshot
    return {
        "id": snapshot.job.id,
        "state": run.final.state,
        "world_size": snapshot.world_size,
        "steps": snapshot.steps,
        "clock": units.clock(snapshot),
    }


def as_text(diff: dict[str, Any]) -> str:
    return "\n".join(_lines(diff))


def _lines(diff: dict[str, Any]) -> Iterator[str]:
    before, after, step = diff["before"], diff["after"], diff["step"]
    amount = f"{abs(step['change'] or 0):.0%}"
    yield {
        "faster": f"Faster: a step takes {amount} less time, which is beyond the runs' own noise.",
        "slower": f"Slower: a step takes {amount} more time, which is beyond the runs' own noise.",
        "same": "No clear change: the difference in step time is within the runs' own noise.",
        "unknown": "No verdict: a run is too short to show its own noise.",
    }[diff["verdict"]]
    yield ""
    for label, run in (("Before", before), ("After", after)):
        size = units.number(run["world_size"])
        yield f"{label + ':':<8}{run['id']}, {run['state']}, {run['steps']:,} steps, world size {size}"
    if (before["world_size"], before["clock"]) != (after["world_size"], after["clock"]):
        yield "The runs differ in world size or clock, so their steps may not be alike."
    yield ""
    yield f"  {'ms per step':<12}{'BEFORE':>10}{'AFTER':>10}{'CHANGE':>10}{'NOISE':>10}"
    for name, row in (("step", step), *diff["parts"].items()):
        styles = {"before_ms": ",.2f", "after_ms": ",.2f", "change_ms": "+,.2f", "noise_ms": ",.2f"}
        cells = "".join(
            f"{units.UNKNOWN if row[key] is None else format(row[key], style):>10}" for key, style in styles.items()
        )
        yield f"  {name:<12}{cells}{'  beyond noise' if row['beyond_noise'] else ''}"
    yield ""
    yield from diff_inside.lines(diff)
    for key, label in (("gone", "Gone"), ("new", "New"), ("kept", "Still there")):
        for each in diff["findings"][key]:
            cost = f" ({each['cost']:.0%})" if each["cost"] else ""
            yield f"{label}: {'/'.join(filter(None, (each['code'], each['cause'])))}{cost}. {each['summary']}"
    if not any(diff["findings"].values()):
        yield "Neither run has a warning."
