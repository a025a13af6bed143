"""top for PyTorch training. The Python interface is what `__all__` names; all else is internal."""

from os import PathLike
from typing import Any

from .wire.errors import UserError

__version__ = "0.4.0"
__all__ = ["UserError", "__version__", "report", "start"]


def start(job: str | None = None, out: str | None = None) -> str | None:
    """Watch and record this process and those that it starts from now on, as `ddptop run` would.

    `job` and `out` are `--job` and `--out`. Returns the job's id. If ddptop cannot start, it says why on
    stderr and returns None, and the job goes on. Under `ddptop run`, or a second time, it changes nothing.
    """
    from .launch.inside import start_inside

    return start_inside(job, out)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext ddptop` calls this. It starts ddptop, and adds the cell magic `%%ddptop`."""
    from .cli.cell_magic import register

    register(shell)


def report(job_or_path: str | int | PathLike[str] | None = None) -> dict[str, Any]:
    """What `ddptop report --json` prints for a running job, a recording, traces or dumps.

    Left out, it is the job that calls this, or else the only one running. Where the command would exit with 2, this
    raises `UserError` or `OSError`.
    """
    from .cli.report import as_dict

    return as_dict(job_or_path)
