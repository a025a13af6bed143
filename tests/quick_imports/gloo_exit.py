"""With or without ddptop, torch aborts if a gloo thread frees a finished collective while Python exits.

On a loaded machine that thread can be late, so a test's process waits until it has had its turn.
A test that gives a gloo job a `sitecustomize` of its own imports this there.
"""

import atexit
import contextlib
import os
import time


def _is_runnable(thread):
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
        return b"(pt_gloo_runloop) R" in file.read()
    return False


@atexit.register
def _wait_for_gloo():
    while any(map(_is_runnable, os.listdir("/proc/self/task"))):
        time.sleep(0.01)
