"""The GPUs that the stand-in NVML library shows."""

import os
from pathlib import Path

MIB = 1 << 20
NO_VALUE = 2**64 - 1
# An H100 80GB under load, in NVML's units.
H100 = {
    "name": "NVIDIA H100 80GB HBM3", "total": 81559 * MIB, "reserved": 480 * MIB, "used": 31744 * MIB,
    "utilization": 100, "power": 634_120, "power_limit": 700_000, "temperature": 61,
    "clock": 1980, "max_clock": 1980, "reasons": 0, "processes": "", "events": 0xB,
}  # fmt: skip


def uuid_of(gpu):
    """Without the prefix, as torch gives it."""
    return f"{gpu:08x}-1111-2222-3333-444455556666"


class Driver:
    def __init__(self, folder, library=None, count=None):
        self.folder = Path(folder)
        self.env = {"STAND_IN_NVML": str(folder), "LD_LIBRARY_PATH": str(library)}
        if count is not None:
            self.set("", count=count)
            for gpu in range(count):
                self.set(gpu, uuid=f"GPU-{uuid_of(gpu)}", **H100)

    def set(self, gpu, **fields):
        """None makes a field unsupported."""
        folder = self.folder / str(gpu)
        folder.mkdir(parents=True, exist_ok=True)
        for field, value in fields.items():
            if value is None:
                (folder / field).unlink()
            else:
                draft = folder / f"{field}.{os.getpid()}"
                draft.write_bytes(value if isinstance(value, bytes) else str(value).encode())
                draft.replace(folder / field)
