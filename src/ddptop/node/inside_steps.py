"""Puts into a rank's ticks what its probe has found inside its steps: modules, FLOPs, GPU memory and idle time."""

from ..stacks.source_files import Sources
from ..wire import codes, ring
from ..wire.samples import RankTick
from .gpu_looks import GpuLooks, Looks
from .inspections import Inspection, Inspections
from .memory_board import MemoryBoard
from .posted import convert
from .timed_modules import RecentSteps, TimedStep


class InsideSteps:
    def __init__(self) -> None:
        self._timed, self._inspections = RecentSteps(), Inspections()
        self.looks = GpuLooks(self._inspections)
        self._memory = MemoryBoard()
        self._has_news = False
        self._batches: tuple[float | None, float | None] = (None, None)  # items in a step, and padding
        self._told: object = self._batches

    def read(self, reader: ring.RingReader) -> None:
        """Raises DamagedRing."""
        if (step := reader.news(ring.MODULES)) is not None:
            self._timed.add(convert(step, TimedStep))
            self._has_news = True
        if (posted := reader.news(ring.INSPECTION)) is not None:
            self._inspections.add(inspection := convert(posted, Inspection))
            self.take_batches(self._batches[0] or inspection.items_per_step)
            self._has_news = True
        if (memory := reader.news(ring.MEMORY)) is not None:
            self._memory.take(memory)
        if (looks := reader.news(ring.LOOKS)) is not None:
            self.looks.add(convert(looks, Looks))

    def take_batches(self, items_per_step: float | None, padding: float | None = None) -> None:
        """None leaves the last figure standing."""
        self._batches = (
            float(f"{items_per_step:.4g}") if items_per_step else self._batches[0],
            self._batches[1] if padding is None else round(padding, 3),
        )

    def add_to(self, tick: RankTick, looked_ns: tuple[int, int], sources: Sources, is_last: bool) -> None:
        if self._has_news:
            found = self._inspections
            tick.modules = self._timed.mean(found.module_flops, found.module_activations_kb, sources)
            tick.work = self._inspections.work(self._timed, sources)
        if self._has_news or self._batches != self._told:
            (tick.items_per_step, tick.padding), self._told = self._batches, self._batches
        self._memory.add_to(tick, sources)
        steps = sum(span.steps if tick.steps else span.batches for span in tick.spans)
        between_us = sum(sum(span.us[codes.GPU_WORK :]) for span in tick.spans)
        tick.gpu_time = self.looks.time(looked_ns, steps, between_us)
        tick.host_lines, self._has_news = self.looks.lines(sources, is_last), False
