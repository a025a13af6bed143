"""Loads the probe once the job has imported torch."""

import sys

from .imports import after_import


def arm() -> None:
    after_import("torch", _install)


def _install() -> None:
    try:
        from .install import install

        install()
    except Exception as error:  # noqa: BLE001 - `import torch` must succeed whatever became of the probe
        from ..wire import debug

        debug.dropped("the probe could not load")
        print(f"ddptop: the probe could not load, and the job goes on without it: {error!r}", file=sys.stderr)
