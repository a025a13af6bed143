"""Halves the time that each process of a test takes to import torch, by keeping the garbage collector off modules.

A cycle that exists during an import is then never freed. So a test of what stays alive uses `USUAL_IMPORTS`.
"""

import gc
from importlib._bootstrap import _module_locks as imports_in_progress

import gloo_exit  # noqa: F401


def _spare_what_imports_make(phase, info):
    if phase == "start" and imports_in_progress:
        gc.freeze()


gc.callbacks.append(_spare_what_imports_make)
