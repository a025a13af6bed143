"""What the probe has counted in the steps that it inspected."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace

from ..stacks.source_files import RawFrame, Sources
from ..wire.samples import LineWork, SlowCall, Work
from ..wire.text import printable
from .timed_modules import ModuleName, RecentSteps, module_names

_STEPS_KEPT = 8
_LINES_KEPT = 4000


@dataclass
class Inspection:
    """As the probe posts it."""

    unknown: str = ""
    scale: float = 1  # from its counts to those of one step
    items: int = 0
    items_per_step: float | None = None
    flops: dict[str, int] = field(default_factory=dict)
    kinds: list[tuple[str, RawFrame | None]] = field(default_factory=list)
    rows: list[tuple[int, str, int, int, int]] = field(default_factory=list)  # parent, name, kind, FLOPs and bytes
    activations: list[int] = field(default_factory=list)  # in bytes, for each row
    lines: list[tuple[RawFrame, LineWork]] = field(default_factory=list)
    copies_between: list[RawFrame] = field(default_factory=list)
    slow: list[tuple[str, str, RawFrame | None, int, int, list[int]]] = field(default_factory=list)


class Inspections:
    def __init__(self) -> None:
        self.lines: dict[tuple[str, int], LineWork] = {}  # in a step, by file and line
        self.copies_between: set[tuple[str, int]] = set()  # the lines whose copies are outside the model's phases
        self.module_flops: dict[ModuleName, float] = {}  # in a step, without its children
        self.module_activations_kb: dict[ModuleName, float] = {}
        self._latest: Inspection | None = None
        self._counted: deque[Inspection] = deque(maxlen=_STEPS_KEPT)

    def add(self, step: Inspection) -> None:
        if len(self.lines) > _LINES_KEPT:
            self.lines.clear()
        self.lines.update(lines := _by_line(step))
        self.copies_between = (self.copies_between - lines.keys()) | {site[:2] for site in step.copies_between}
        if step.activations:
            sizes_kb = (nbytes / 1024 for nbytes in step.activations)
            self.module_activations_kb = dict(zip(module_names(step.rows, step.kinds), sizes_kb, strict=True))
        if step.unknown and self._counted:  # as when the job has gone on to replay a graph of the same step
            return
        self._latest = step
        if not step.unknown and step.items:
            self._counted.append(step)
            names = module_names(step.rows, step.kinds)
            self.module_flops = {name: row[3] * step.scale for name, row in zip(names, step.rows, strict=True)}

    def work(self, timed: RecentSteps, sources: Sources) -> Work | None:
        if (step := self._latest) is None:
            return None
        flops = sum((Counter(counted.flops) for counted in self._counted), Counter[str]())
        items = sum(counted.items for counted in self._counted)
        work = Work({printable(number): count / items for number, count in flops.items()}, printable(step.unknown))
        names = module_names(step.rows, step.kinds)
        for kind, why, site, own_flops, nbytes, rows in step.slow:
            call = SlowCall(printable(kind), printable(why), site and sources.place([site]))
            call.flops, call.nbytes = round(own_flops * step.scale), round(nbytes * step.scale)
            if min(rows) >= 0 and all(names[row] in timed.own_us for row in rows):
                call.modules_us = round(sum(timed.own_us[names[row]] for row in rows))
                call.modules_flops = round(step.scale * sum(step.rows[row][3] for row in rows))
                call.modules_nbytes = round(step.scale * sum(step.rows[row][4] for row in rows))
            work.slow.append(call)
        return work


def _by_line(step: Inspection) -> dict[tuple[str, int], LineWork]:
    """A comprehension is a function of its own, so a line can come twice."""
    found: dict[tuple[str, int], LineWork] = {}
    for (file, line, _), work in step.lines:
        known = found.get((file, line), LineWork())
        counts = {
            name: round(getattr(known, name) + getattr(work, name) * step.scale, 2)
            for name, value in vars(work).items()
            if not isinstance(value, (str, bool))
        }
        found[file, line] = replace(work, sync=printable(work.sync or known.sync), **counts)
    return found
