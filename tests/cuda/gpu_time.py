"""Known amounts of GPU time, on hardware or on the stand-in."""

import functools
import os
import time

import torch

_TRIAL_CYCLES = 20_000_000


@functools.cache
def _cycles_per_ms():
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    torch.cuda._sleep(_TRIAL_CYCLES)  # so that the stream never waits for the host between the two events
    start.record()
    torch.cuda._sleep(_TRIAL_CYCLES)
    end.record()
    end.synchronize()
    return _TRIAL_CYCLES / start.elapsed_time(end)


def take_gpu(index):
    torch.cuda.set_device(index)
    keep_busy(0)


def keep_busy(ms):
    """Launch one kernel that lasts so long. The stand-in's clock is 1 GHz, however hot it is told to be."""
    torch.cuda._sleep(int(ms * (1_000_000 if "VGPU_DIR" in os.environ else _cycles_per_ms())))


def tell_window(began_ns):
    """Print the time that this process trained in, for comparison with the stand-in's log."""
    torch.cuda.synchronize()
    print(f"window {os.environ.get('RANK', 0)} {os.getpid()} {began_ns} {time.monotonic_ns()}\n", end="", flush=True)
