"""Readings of a process, and a figure set beside its target."""

from pathlib import Path

import psutil


def verdict(what: str, measured: float, target: float, unit: str) -> bool:
    met = measured <= target
    print(
        f"{what}: {measured:.3g} {unit}; target at most {target:.3g} {unit}: {'met' if met else 'MISSED'}", flush=True
    )
    return met


def cpu_s(process: psutil.Process) -> float:
    """With that of the children that it has waited for, such as py-spy."""
    return float(sum(process.cpu_times()[:4]))


def peak_mb(process: psutil.Process) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) * 1024 / 1e6
