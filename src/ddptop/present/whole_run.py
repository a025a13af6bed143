"""The whole run: where its wall time went, its throughput, and its step times."""

from statistics import fmean
from typing import Any

from rich.text import Text

from ..findings import words
from ..findings.attempts import all_rows
from ..findings.diagnose import Diagnosis
from ..findings.wall_time import start_up_parts
from ..job import step_parts
from ..job.arithmetic import arithmetic
from ..job.once import once
from ..job.periods import Period
from ..job.snapshot import Snapshot
from ..job.throughput import readers, throughput
from ..wire.frames import frame_json
from ..wire.samples import WallTime
from . import glyphs, memory_view, units

_PARTS = ("start_up", "training", "hung", "tear_down", "between_attempts")
_LEAST_TFLOPS = 0.001
_ATTEMPTS_SHOWN = 12
_WORTH_SAYING = 0.005


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    snapshot, time = diagnosis.snapshot, diagnosis.wall_time
    seconds = time and {"wall": time.total_us / 1e6, **{name: us / 1e6 for name, us in zip(_PARTS, time, strict=False)}}
    gpus, start_up, rates = _gpus(snapshot), start_up_parts(snapshot), throughput(snapshot, snapshot.whole)
    paddings = [rank.padding for rank in snapshot.ranks.values() if rank.padding is not None]
    parts, generated = step_parts.parts(snapshot), step_parts.generated(snapshot, readers(snapshot))
    parts_us = {part.name: part.us for part in parts}
    return {
        "seconds": seconds,
        "goodput": round(time.useful_us / time.total_us, 4) if time and time.total_us else None,
        "gpu_hours": {name: own_s * gpus / 3600 for name, own_s in seconds.items()} if seconds and gpus else None,
        "training_seconds": time
        and {
            "evaluation": time.evaluation_us / 1e6,
            "checkpoints": time.checkpoints_us / 1e6,
            "generation": generated[2] / 1e6 if generated else 0,
            "rollout": parts_us.get(step_parts.ROLLOUT, 0) / 1e6,
            "reward": parts_us.get(step_parts.REWARD, 0) / 1e6,
            "idle": idle_us(snapshot) / 1e6,
        },
        "step_parts": [
            {
                "name": part.name,
                "seconds": part.us / 1e6,
                "share": round(part.share, 4),
                "where": frame_json(part.where),
            }
            for part in parts
        ],
        "prompts_per_s": generated and round(generated[0], 3),
        "generated_tokens_per_s": generated and round(generated[1], 2),
        "attempts": [
            {
                "attempt": row.number,
                "seconds": row.us / 1e6,
                "steps": row.steps,
                "ended": row.ended,
                "repeated_s": row.repeated_us and row.repeated_us / 1e6,
            }
            for row in all_rows(diagnosis)
        ],
        "start_up": start_up
        and {
            "rank": start_up.rank,
            "seconds": {name: us / 1e6 for name, us in start_up.parts_us.items()},
            "lines": [{"where": frame_json(frame), "seconds": us / 1e6} for frame, us in start_up.lines],
        },
        **{name: None if each is None else round(each, 2) for name, each in rates._asdict().items()},
        **{
            name: each and float(f"{each:.4g}") for name, each in arithmetic(snapshot, snapshot.whole)._asdict().items()
        },
        "padding": round(fmean(paddings), 3) if paddings else None,
        "step_times": {"steps_each": snapshot.trend.steps, "median_s": [us / 1e6 for us in snapshot.trend.step_us]},
    }


def _gpus(snapshot: Snapshot) -> int:
    """Ranks that are out of view are taken to have as many as the others."""
    own = {(rank.node, uuid) for rank in snapshot.ranks.values() for uuid in rank.facts.gpus}
    return round(len(own) * (snapshot.world_size or 1) / max(1, len(snapshot.ranks)))


@once
def rates(snapshot: Snapshot, period: Period) -> list[str]:
    samples, tokens, left_s = throughput(snapshot, period)
    named = [(tokens, "tokens"), (samples, "samples")]
    if (generated := step_parts.generated(snapshot, readers(snapshot))) and _is_for_generation(snapshot):
        named = [(generated[1], "new tokens"), (generated[0], "prompts")]
    said = [f"{units.abbreviated(rate)} {name}/s" for rate, name in named if rate]
    return said + (
        [] if left_s is None or snapshot.cut_short else [f"epoch ends in {words.duration(max(left_s, 1) * 1e6)}"]
    )


def _is_for_generation(snapshot: Snapshot) -> bool:
    """A few samples of text in a long training run are not."""
    trains = any(rank.trains for rank in snapshot.ranks.values())
    return not trains or any(part.name == step_parts.GENERATION for part in step_parts.parts(snapshot))


def idle_us(snapshot: Snapshot) -> int:
    return snapshot.whole.idle_us + sum(rank.idle_us for rank in snapshot.ranks.values()) // max(1, len(snapshot.ranks))


@once
def parts_of_a_step(snapshot: Snapshot) -> str:
    """`generation 40% at grpo.py:9, reward 50% at ...`, or nothing."""
    return ", ".join(f"{part.name} {part.share:.0%}{words.at(part.where)}" for part in step_parts.parts(snapshot))


def attempt_lines(diagnosis: Diagnosis) -> list[str]:
    """A table, if there were several."""
    if not diagnosis.snapshot.job.attempts or len(rows := all_rows(diagnosis)) < 2:
        return []
    lines = [f"{'ATTEMPT':>7}{'TIME':>10}{'STEPS':>10}{'DONE AGAIN':>12}  ENDED"]
    for row in rows[-_ATTEMPTS_SHOWN:]:
        again = words.duration(row.repeated_us) if row.repeated_us else units.UNKNOWN
        lines.append(f"{row.number:>7}{words.duration(row.us):>10}{row.steps:>10,}{again:>12}  {row.ended}")
    return lines


@once
def speeds(snapshot: Snapshot, period: Period) -> list[str]:
    """A CPU's is not worth the room, unless the user has asked with a peak."""
    tflops, mfu = arithmetic(snapshot, period)
    if tflops is None or (mfu is None and not any(rank.facts.on_device for rank in snapshot.ranks.values())):
        return []
    each = " each" if len(snapshot.ranks) > 1 else ""
    speed = units.significant(tflops) if tflops >= _LEAST_TFLOPS else f"<{_LEAST_TFLOPS}"
    return [f"{speed} TFLOP/s{each}", *([] if mfu is None else [f"MFU {units.fine_share(mfu, 1)}"])]


@once
def wall_time_sentence(diagnosis: Diagnosis) -> str:
    snapshot, time = diagnosis.snapshot, diagnosis.wall_time
    if time is None or not time.total_us or not snapshot.ranks:
        return ""
    gpu_hours = f", or {units.significant(time.total_us * gpus / 3.6e9)} GPU-hours" if (gpus := _gpus(snapshot)) else ""
    trains = any(rank.trains or rank.facts.has_optimizer for rank in snapshot.ranks.values())
    parts = _parts(time, idle_us(snapshot), "training" if trains else "inference")
    return f"{words.duration(time.total_us)}{gpu_hours}, goodput {units.share(time.useful_us, time.total_us)}: {parts}."


def sentences(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """Each with its label."""
    snapshot = diagnosis.snapshot
    if not wall_time_sentence(diagnosis):
        return []
    said = [("Wall time", wall_time_sentence(diagnosis))]
    if start_up := start_up_parts(snapshot):
        said.append(("Start-up", f"{_listed(start_up.parts_us, sum(start_up.parts_us.values()))}."))
    if not diagnosis.hang and (own := [*speeds(snapshot, snapshot.whole), *rates(snapshot, snapshot.whole)]):
        said.append(("Throughput", f"{', '.join(own)}."))
    if split := parts_of_a_step(snapshot):
        said.append(("Each step", f"{split}."))
    if held := memory_view.sentence(snapshot):
        said.append(("GPU memory", held))
    return said


def _parts(time: WallTime, idle: int, work: str) -> str:
    names = ("start-up", work, "hung", "tear-down", "between attempts")
    within_us = {
        "evaluation": time.evaluation_us,
        "checkpoints": time.checkpoints_us,
        "waiting for work": min(idle, time.training_us),
    }
    within = _listed(within_us, time.total_us)
    return _listed(dict(zip(names, time, strict=False)), time.total_us) + (
        f". {work.title()} includes {within}" if within else ""
    )


def _listed(parts_us: dict[str, int], total_us: int) -> str:
    return ", ".join(f"{name} {words.duration(us)}" for name, us in parts_us.items() if us > _WORTH_SAYING * total_us)


def step_plot(snapshot: Snapshot, width: int) -> Text | None:
    """Over the whole run."""
    times_us, room = snapshot.trend.step_us, max(8, width - 44)
    if len(times_us) < 4:
        return None
    shown_us = [times_us[at * len(times_us) // room] for at in range(room)] if len(times_us) > room else times_us
    figures = f"  from {words.duration(times_us[0])} to {words.duration(times_us[-1])}"
    return Text.assemble(
        " whole run ", glyphs.sparkline(shown_us, 4 / 3 * sorted(times_us)[len(times_us) // 8]), (figures, "dim")
    )
