"""A rank with the probe in it: its ring, read as samples."""

import os
import random
import time
from collections import deque
from dataclasses import replace
from itertools import takewhile, zip_longest
from operator import sub
from typing import Any

from ..stacks.classify import classify
from ..stacks.source_files import Sources
from ..stacks.training_loop import TrainingLoop
from ..wire import codes, procfs, ring
from ..wire.debug import dropped
from ..wire.masking import mask
from ..wire.pace import STEPS_KEPT, WARM_UP_STEPS, Pace
from ..wire.samples import (
    Death,
    LoaderFacts,
    Now,
    RankFacts,
    RankTick,
    RegionTimes,
    Span,
    StreamView,
    Sync,
    Volume,
)
from ..wire.text import printable
from . import deaths, dense_records
from .activity_board import ActivityBoard
from .folding import AT_ONCE_US, Folder
from .inside_steps import InsideSteps
from .posted import Claims, Device, LoaderQueues, Queues, Site, convert
from .process import RankProcess
from .suspensions import Suspensions
from .timed_modules import RegionReader, aged
from .workers import Loader

_UNREAD_AT_MOST = ring.RANK.capacity // 8
_FRESH_NS = (300_000_000, 1_500_000_000)
_LONG_IN_A_CALL_US = 300_000
_INTO_A_STALL_NS = 200_000_000
_STARVED_US = 80_000
_TOTALS = slice(-1 - codes.PHASES, -1)  # of a record or a slot


class ProbedRank(RankProcess):
    def __init__(self, pid: int, folder: str, suspensions: Suspensions) -> None:
        super().__init__(pid, folder)
        self.suspended_us = 0  # that its spans leave out
        self.interrupted = False  # by a signal, since the last tick
        self._suspensions = suspensions
        self.claims = Claims()
        self.loop = TrainingLoop(self.sources)
        # A stall in host time that a stack has shown to be a wait for input: its start, and the loader if any.
        self.input_stall: tuple[int, int] | None = None
        self._inside = InsideSteps()
        self._activity = ActivityBoard()
        self._region_reader = RegionReader()
        self._regions: RegionTimes | None = None  # until the next tick has told of them
        self._gone_ns = 0
        self._exit_code: int | None = None
        self._loaders: dict[int, Loader] = {}
        self._folder = folder
        self._probed_at = time.time()
        if self.open_ring():
            self._probed_at = os.stat(os.path.join(folder, f"{pid}{ring.RANK.suffix}")).st_atime
        self._slot: tuple[int, ...] | None = None
        self._device: Device | None = None
        self._glanced_ns = 0
        self._spans: list[Span] = []
        self._launch: Span | None = None  # the latest span, while its wait may yet follow at once
        self._folding = Folder()
        self._allocator_mb: list[tuple[int, int]] = []
        self._step_us = 0
        self._recent_steps_us: deque[int] = deque(maxlen=STEPS_KEPT)
        self._last = self.ring.bookmark if self.ring else (0,) * (ring.LAST_STAMP - ring.STEPS)
        self.steps, self.batches = self._last[:2]  # as far as an earlier collector got

    @property
    def loaders(self) -> dict[int, Loader]:
        return self._loaders

    @property
    def pace(self) -> Pace:
        return Pace.of(self._recent_steps_us) if self._is_warm else Pace()

    @property
    def _is_warm(self) -> bool:
        return len(self._recent_steps_us) > WARM_UP_STEPS

    @property
    def since_ns(self) -> int | None:
        """When the host's phase in progress began, on the monotonic clock."""
        return None if self._slot is None else self._slot[0]

    @property
    def has_begun(self) -> bool:
        return bool(self._slot and self._slot[2])

    @property
    def launched_steps(self) -> int:
        """By the host's count, which on CUDA is ahead of `steps`."""
        return 0 if self._slot is None else self._slot[ring.STEPS - 1] or self._slot[ring.BATCHES - 1]

    @property
    def gpu_busy(self) -> bool | None:
        device = self._seen_device()
        return device.busy if device else None

    @property
    def may_spin(self) -> bool:
        return self.facts.on_device and self.gpu_busy is None

    @property
    def has_trained(self) -> bool:
        return bool(self._slot and (self._slot[ring.STEPS - 1] or self._slot[_TOTALS][codes.BACKWARD]))

    def _accounted_ns(self) -> int:
        """The moment that the totals reach. On CUDA, that is when the device came to where it is."""
        assert self._slot is not None
        return self._slot[2] + sum(self._slot[_TOTALS])

    def _seen_device(self) -> Device | None:
        """None while the GIL is held, say. The longer the device had been in one place, the longer a look holds."""
        device = self._device
        if device is None or self._slot is None or self.gone:
            return None
        holds_ns = min(max(_FRESH_NS[0], (device.at_ns - self._accounted_ns()) // 2), _FRESH_NS[1])
        return device if self._glanced_ns - device.at_ns < holds_ns else None

    def is_still(self, since_ns: int) -> bool:
        """Whether the phase that began then is in progress at this instant. Any thread may ask."""
        try:
            slot = reader.slot() if (reader := self.ring) else None
        except (OSError, ring.DamagedRing):
            dropped()
            return False
        return slot is not None and slot[0] == since_ns

    def glance(self) -> None:
        """Between ticks, only what cannot wait: new workers, a stall, and a ring that fills. Raises DamagedRing."""
        if self.ring is None:
            return
        if (queues := self.ring.news(ring.QUEUES)) is not None:
            self._take_queues(convert(queues, Queues))
        for loader in self.loaders.values():
            loader.open_rings()
        self._glanced_ns = time.monotonic_ns()
        if self.facts.on_device and (device := self.ring.news(ring.DEVICE)) is not None:
            self._device = convert(device, Device)
            if not 0 <= self._device.phase < codes.GPU_WORK:
                raise ring.DamagedRing("no such phase")
        self._slot = self.ring.slot() or self._slot
        if self._slot is not None:
            if not 0 <= self._slot[1] < codes.GPU_WORK or min(map(sub, self._slot[_TOTALS], self._last[_TOTALS])) < 0:
                raise ring.DamagedRing("no such phase, or time runs backwards")
            if self._slot[-1] - self._last[-1] > _UNREAD_AT_MOST or not self._is_warm:
                self._take_records()

    def poll(self) -> None:
        """Read the whole ring. Raises DamagedRing."""
        if self.ring is not None and (facts := self.ring.news(ring.FACTS)) is not None:
            self._take_facts(facts)
        self._take_passes()
        self.glance()
        self._take_records()
        self._take_layers()

    def awaited(self) -> tuple[int, int] | None:
        """The loader that it waits for at this moment, and the pid of the process that fetches."""
        if self._slot is None or self.gone:
            return None
        loader, worker = self._slot[ring.LOADER - 1 : ring.WORKER_ID]
        if self.input_stall and self.input_stall[0] == self._slot[0]:
            loader, worker = self._source_of_stall()
        elif self._slot[1] not in codes.DATA_PHASES:
            return None
        if loader in self.loaders and (workers := list(self.loaders[loader].workers.values())):
            return loader, (self.loaders[loader].workers.get(worker) or random.choice(workers)).pid
        return (
            (loader, self.pid) if any(one.id == loader and one.num_workers == 0 for one in self.facts.loaders) else None
        )

    def _take_layers(self) -> None:
        if self.ring is None or self._slot is None:
            return
        self._inside.read(self.ring)
        if (activity := self.ring.news(ring.ACTIVITY)) is not None:
            self._activity.take(activity)
        if self.facts.regions and self.has_begun:
            of_ns = self._accounted_ns() - self._slot[2]
            regions = self._region_reader.read(self.ring.regions(), len(self.facts.regions), of_ns)
            regions.slices[:0] = self._regions.slices if self._regions else ()
            self._regions = regions

    def now(self, at_ns: int) -> Now | None:
        if self._slot is None or self.gone:
            return None
        since_ns, phase, began_ns = self._slot[:3]
        *sync, loader, worker = self._slot[ring.GROUP - 1 : ring.WORKER_ID]
        if (device := self._seen_device()) is not None:
            since_ns, phase, sync = self._accounted_ns(), device.phase, list(device.sync)
            if device.busy and phase in (*codes.HOST_PHASES, *codes.DATA_PHASES):
                phase = codes.OPTIMIZER  # which stands for all of the GPU's work between steps
        if self.input_stall and self.input_stall[0] == self._slot[0] and phase == codes.HOST:
            phase, (loader, worker) = codes.DATA, self._source_of_stall()
        for_us = max(0, at_ns - since_ns - self._suspensions.within_ns(since_ns, at_ns)) // 1000
        # Before the first batch or forward there are no totals, which the empty tuple says.
        open_us = self._suspensions.taken_from(_durations(self._slot[_TOTALS], self._last[_TOTALS]), since_ns) or (0,)
        open_us = self._folding.with_held_time(open_us) if began_ns else ()
        return Now(phase, for_us, open_us, _sync(*sync), loader, worker)

    def _source_of_stall(self) -> tuple[int, int]:
        number = self.input_stall[1] if self.input_stall else -1
        owing = self.loaders[number].next_worker if number in self.loaders else None
        return number, -1 if owing is None else owing

    def tick(self, number: int, at_ns: int, detailed: bool) -> RankTick:
        usage = self.meter.usage()
        if usage is procfs.GONE and not self.gone:
            self._finalize()
        self._keep(None)
        spans, self._spans = self._spans, []
        now, probed_for_s = self.now(at_ns), time.time() - self._probed_at
        detailed = detailed or _waited_for_data_us(spans, now) > _STARVED_US
        ticks = [loader.tick(detailed, probed_for_s, self.sources) for loader in self.loaders.values()]
        loaders = [tick for tick in ticks if tick is not None]
        stream = self._stream_view(now) if now else None
        samples, tokens, saved_ns = self._slot[ring.SAMPLES - 1 : ring.SAVED_NS] if self._slot else (0, 0, 0)
        volume = Volume(samples, tokens, saved_ns // 1000) if samples or saved_ns else None
        counts, entered = (self.steps, self.batches), list(self._folding.entered.values())
        tick = RankTick(number, *counts, spans, now, usage, loaders, self._allocator_mb, stream, entered, None, volume)
        tick.regions, self._regions = self._regions and aged(self._regions, at_ns), None
        self._inside.add_to(tick, self._device.looked_ns if self._device else (0, 0), self.sources, self.gone)
        self._activity.add_to(tick, self.sources, self.loop)
        if self._inside.looks.wants_inspection():
            self.tell("inspect")
        return tick

    def death(self, at_ns: int) -> Death | None:
        """Once it has gone, or an error has ended its script. The exit code may be known only later."""
        raised, phase = self.claims.raised, self._slot[1] if self._slot else codes.HOST
        progress = sum(self._slot[ring.STEPS - 1 : ring.BATCHES]) if self._slot else None
        if raised and not raised.fatal and (progress is None or progress - raised.progress >= codes.WENT_ON):
            raised = None  # it was caught, and the job went on
        if not self.gone and not (raised and raised.fatal):
            return None
        if self.gone and self._exit_code is None:
            self._exit_code = deaths.exit_code(self._folder, self.pid)
        frames = deaths.last_stack(self._folder, self.pid, self.sources)
        if not frames and phase == codes.FORWARD and self.claims.training_sites and not self.claims.inference_sites:
            frames = self.sources.stack(self.claims.training_sites[-1])
        age_us = max(0, at_ns - (raised.at_ns if raised else self._gone_ns)) // 1000
        error = deaths.cleaned(raised.error, self.sources) if raised else None
        fatal, abrupt = bool(raised and raised.fatal), self.gone and not self.claims.exiting
        return Death(self._exit_code, error, fatal, phase, frames, abrupt=abrupt, age_us=age_us)

    def _stream_view(self, now: Now) -> StreamView | None:
        if (device := self._seen_device()) is None:
            return None
        view = StreamView(device.busy, hidden_data_wait=device.hidden_data_wait)
        if device.site and now.phase == codes.BLOCKED and now.for_us > _LONG_IN_A_CALL_US:
            view.called_at = next(iter(self.sources.stack([device.site])), None)
        return view

    def close(self, remove: bool = True) -> None:
        for loader in self.loaders.values():
            loader.update([], -1)
        super().close(remove)

    def _finalize(self) -> None:
        """Take what the rank left, up to its last mark."""
        self.poll()
        self._keep(None)
        self._spans += self._folding.cut()
        now = self.now(self._glanced_ns)
        if now is not None and any(now.open_us):
            self._spans.append(Span(now.open_us))
        self.gone, self._gone_ns = True, time.monotonic_ns()
        self._exit_code = deaths.exit_code(self._folder, self.pid)
        self.close()

    def _take_records(self) -> None:
        data = self.ring.take(self._slot) if self.ring and self._slot else b""
        dense = set() if self.input_stall or self._suspensions.are_recent() else self._folding.dense
        for record, stretch in dense_records.pieces(data, self._last, dense):
            if stretch is None:
                self._take_record(record)
            else:
                self._keep(None)
                self._folding.take_stretch(stretch)
                self._last, self._step_us = record, self._step_us + stretch.total_us

    def _take_record(self, record: tuple[int, ...]) -> None:
        last, self._last = self._last, record
        self.steps, self.batches, flags, synced, items, inferences, *sync, loader, worker = record[: _TOTALS.start]
        us = _durations(record[_TOTALS], last[_TOTALS])
        if self._slot and record[-1] == last[-1] + 1:
            us, whole_us = self._suspensions.taken_from(us, self._slot[2] + sum(record[_TOTALS])), sum(us)
            self.suspended_us += whole_us - sum(us)
        steps, batches = max(0, self.steps - last[0]), max(0, self.batches - last[1])
        if record[-1] != last[-1] + 1:
            self._keep(Span(us, steps, batches, flags=flags | codes.MERGED))
            return
        if not any(us[codes.DATA : codes.EPOCH_START + 1]) and not items:
            loader = worker = -1
        if (
            self.input_stall
            and self._slot
            and self._slot[2] + sum(record[_TOTALS]) > self.input_stall[0] + _INTO_A_STALL_NS
        ):
            us, (loader, worker), self.input_stall = (0, sum(us[:2]), *us[2:]), self._source_of_stall(), None
        flags |= synced & (codes.LAUNCH | codes.JOINED)
        ended_in = _sync(*sync) if synced else None
        self._keep(Span(us, steps, batches, ended_in, loader, worker, items, flags, inferences=inferences))
        self._step_us += sum(us)
        if steps or (batches and not self.steps):
            self._recent_steps_us.append(self._step_us)
            self._step_us = 0

    def _keep(self, span: Span | None) -> None:
        """None says that no more will come for now."""
        launch, self._launch = self._launch, None
        if launch and span and _waits_at_once(launch, span):
            span = launch._replace(us=tuple(map(sum, zip_longest(launch.us, span.us, fillvalue=0))), flags=span.flags)
        elif launch:
            self._spans += self._folding.take(launch)
        if span and span.flags & codes.LAUNCH:
            self._launch = span
        elif span:
            self._spans += self._folding.take(span)

    def _take_facts(self, posted: Any) -> None:
        old, self.claims = self.claims, convert(posted, Claims)
        self._inside.take_batches(self.claims.items_per_step)
        self.thread_id = self.claims.thread_id or self.pid
        if (raised := self.claims.raised) and raised != old.raised:
            self.interrupted |= raised.error.type == "KeyboardInterrupt"
        if self.claims.script != old.script:
            self.sources = Sources(self.pid, self.claims.script, self._folder)
        sites = (self.claims.training_sites, self.claims.inference_sites, self.claims.losses)
        if sites != (old.training_sites, old.inference_sites, old.losses):
            self.loop = TrainingLoop(self.sources, *sites)
        facts = convert({**posted, "rank": self.facts.rank, "pid": self.pid}, RankFacts)
        facts.versions = {printable(name): printable(text) for name, text in facts.versions.items()}
        facts.problems = [printable(problem) for problem in facts.problems]
        facts.killed_workers = [(pid, number, printable(name)) for pid, number, name in facts.killed_workers]
        for group in facts.groups:
            group.name, group.description = printable(group.name), printable(group.description)[:60]
        for loader, site in zip(facts.loaders, self.claims.loaders, strict=True):
            self._place(loader, site)
        self._place_lines(facts)
        facts.start_up = self.facts.start_up
        try:
            facts.cores = len(os.sched_getaffinity(self.pid))
        except OSError:
            dropped()
            facts.cores = self.facts.cores
        self.facts_changed |= facts != self.facts
        self.facts = facts

    def _place_lines(self, facts: RankFacts) -> None:
        sources, training = self.sources, self.claims.training_sites
        facts.framework = classify([frame for site in training for frame in sources.frames(site)]).framework
        facts.evaluates_at = list(dict.fromkeys(filter(None, map(sources.place, self.claims.inference_sites))))
        facts.trains_at = sources.place(training[-1]) if training else None
        facts.collects_at, facts.keeps_loss_at = sources.placed(facts.collects_at), self.loop.keeps_loss_at()
        for region in facts.regions:
            region.name, region.where = printable(mask(region.name)), sources.placed(region.where)
        for switch in facts.switches:
            switch.where = sources.placed(switch.where)
        if facts.tuning:
            facts.tuning.where = sources.placed(facts.tuning.where)
        facts.gpu_name = facts.gpu_name and printable(facts.gpu_name)
        if facts.unsynced and training:
            facts.unsynced.where = sources.place(training[-1])

    def _take_passes(self) -> None:
        passes = self.ring.passes(len(self.facts.loaders)) if self.ring else []
        passes_now = [(epochs, None if length < 0 or not epochs else length) for epochs, length in passes]
        pairs = list(zip(self.facts.loaders, passes_now, strict=False))
        if any((loader.epochs, loader.last_length) != own for loader, own in pairs):
            loaders = [replace(loader, epochs=epochs, last_length=length) for loader, (epochs, length) in pairs]
            self.facts, self.facts_changed = replace(self.facts, loaders=loaders), True

    def _place(self, loader: LoaderFacts, site: Site) -> None:
        loader.dataset, loader.sampler = printable(loader.dataset), printable(loader.sampler)
        loader.where, loader.unpinnable = self.sources.place(site.stack), printable(loader.unpinnable)
        makers = takewhile(lambda frame: not frame.user, self.sources.frames(site.stack))
        loader.maker = classify(list(makers)).framework

    def _take_queues(self, queues: Queues) -> None:
        self._allocator_mb = queues.allocator_mb
        self._inside.take_batches(queues.items_per_step, queues.padding)
        for number in queues.loaders.keys() - self.loaders.keys():
            self.loaders[number] = Loader(number, self._folder)
        for number, loader in self.loaders.items():
            posted = queues.loaders.get(number, LoaderQueues([], -1))
            loader.update(posted.workers, posted.next)
            loader.position = posted.position


def _waited_for_data_us(spans: list[Span], now: Now | None) -> int:
    open_us = now.for_us if now and now.phase in codes.DATA_PHASES else 0
    return open_us + sum([sum(span.us[codes.DATA : codes.EPOCH_START + 1]) for span in spans if span.loader >= 0])


def _waits_at_once(launch: Span, span: Span) -> bool:
    """Whether the two are a blocking call, which torch makes of a launch and a wait."""
    if span.sync != launch.sync or span.flags != launch.flags & ~codes.LAUNCH:
        return False
    between_us = sum(span.us) - sum(span.us[codes.BLOCKED : codes.BLOCKED + 1])
    return not (span.steps or span.batches) and between_us < AT_ONCE_US + sum(launch.us) // 20


def _durations(totals_ns: Any, earlier_ns: Any) -> tuple[int, ...]:
    """Each total is rounded before the difference is taken, so that rounding never adds up."""
    us = [new // 1000 - old // 1000 if new != old else 0 for new, old in zip(totals_ns, earlier_ns, strict=True)]
    if min(us) < 0:
        raise ring.DamagedRing("time runs backwards")
    while us and not us[-1]:
        us.pop()
    return tuple(us)


def _sync(group: int, seq: int, op: int, nbytes: int, message: int) -> Sync | None:
    return Sync(group, seq, codes.OPS[op], nbytes, message) if 0 < op < len(codes.OPS) else None
