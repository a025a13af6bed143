"""What a torch.profiler trace of one rank comes down to."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class DeviceTime:
    """One GPU's time, from its first recorded activity to its last."""

    device: int
    span_us: float
    compute_us: float
    comm_us: float
    exposed_comm_us: float
    idle_us: float


@dataclass
class Profile:
    rank: int
    file: str
    devices: list[DeviceTime] = field(default_factory=list)
