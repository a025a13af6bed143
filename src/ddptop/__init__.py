"""top for PyTorch training. The Python interface is `start` and `__version__`; all else is internal."""

__version__ = "0.1.0"
__all__ = ["__version__", "start"]


def start(job: str | None = None, out: str | None = None) -> str | None:
    """Watch and record this process and those that it starts from now on, as `ddptop run` would.

    `job` and `out` are `--job` and `--out`. Returns the job's id. If ddptop cannot start, it says why on
    stderr and returns None, and the job goes on. Under `ddptop run`, or a second time, it changes nothing.
    """
    from .launch.inside import start_inside

    return start_inside(job, out)
