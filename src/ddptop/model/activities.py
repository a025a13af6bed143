"""What a stack shows a rank to be busy with, where standing still for long is no fault."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..wire import roles
from ..wire.samples import Frame, Stack

DEBUGGING = "stopped in a debugger"
SAVING = "saving"
COMPILING = "compiling"
EVALUATING = "evaluating"

# Each with the paths of libraries that show it, and the names of functions outside torch that do.
_SIGNS = {
    DEBUGGING: (r"/[bp]db\.py$|/(debugpy|pydevd\w*|_pydevd_bundle|ipdb|pudb)/", r"(?!)"),
    SAVING: (
        r"/torch/serialization\.py$|/torch/distributed/checkpoint/|/safetensors/",
        r"(^|[._])(save|checkpoint(ing)?|ckpt)($|_)",
    ),
    COMPILING: (
        r"/torch/(_inductor/(?!output_code|runtime/|utils)|_dynamo/convert_frame|utils/cpp_extension)|/triton/compiler/",
        r"(?!)",
    ),
    EVALUATING: (
        r"/loops/evaluation_loop\.py$",
        r"(^|[._])(eval|evaluate|evaluation|validate|validation|generate)($|_)",
    ),
}


def activity(stack: Stack) -> str:
    found = next((name for name in _SIGNS if shows(stack.frames, name)), "")
    return found or EVALUATING * (stack.role == roles.EVALUATION)


def shows(frames: Sequence[Frame], name: str) -> bool:
    paths, functions = _SIGNS[name]
    return any(
        re.search(paths, frame.file)
        or ("/torch/" not in frame.file and re.search(functions, frame.function, re.IGNORECASE))
        for frame in frames
    )
