"""What the frames of torch, of other libraries and of the standard library stand for.

Each pattern is searched for in `/path/within/its/root.py:function`. The user's own frames never match.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Generic, TypeVar

from ..wire import codes, roles
from ..wire.origin import within_root
from ..wire.samples import Frame

T = TypeVar("T")

# What a rank can be busy with, where standing still for long is no fault. Recordings hold these names.
DEBUGGING, SAVING, COMPILING, EVALUATING = "stopped in a debugger", "saving", "compiling", "evaluating"
ASKING = "waiting for the keyboard"
# The stages of a fetch that are not named after a class or function.
READ, DECODE, COLLATE = "read", "decode", "collate"


def bare(function: str) -> str:
    """A function's name without its class, which py-spy gives from Python 3.11 on."""
    return function.rpartition(".")[2]


class Signs(Generic[T]):
    """Patterns, each with what it stands for. The first that matches any frame wins."""

    def __init__(self, *rows: tuple[T, str]) -> None:
        self._rows = rows
        self._first_row = lru_cache(4096)(self._search)

    def _search(self, file: str, function: str) -> int:
        text = f"{within_root(file)}:{bare(function)}"
        return next((at for at, (_, pattern) in enumerate(self._rows) if re.search(pattern, text)), len(self._rows))

    def in_frames(self, frames: Iterable[Frame]) -> T | None:
        at = min([len(self._rows), *(self._first_row(f.file, f.function) for f in frames if not f.user)])
        return self._rows[at][0] if at < len(self._rows) else None


_C10D = r"/torch/distributed/distributed_c10d\.py:"
_ITERATING = r".*:__(next|iter)__$"
_EVALUATING = r"/transformers/trainer\.py:evaluate$|/loops/evaluation_loop\.py:"
_COLLECTING = r"/stable_baselines3/.*:collect_rollouts$"

PHASES = Signs(
    (codes.DATA, r"(/torch/utils/data/dataloader\.py|/torchdata/stateful_dataloader/)" + _ITERATING),
    (codes.COMPILE, r"/torch/_dynamo/convert_frame\.py:|/torch/_inductor/(async_compile|graph|scheduler)\.py:"),
    (codes.HOST, _C10D + "(_object_to_tensor|_tensor_to_object)$"),
    (codes.BLOCKED, _C10D + r"|/torch/nn/parallel/distributed\.py:_sync_buffers$"),
    (codes.BACKWARD, r"/torch/autograd/__init__\.py:(backward|grad)$"),
    (codes.FORWARD, r"/torch/nn/modules/module\.py:_call_impl$"),
    (codes.OPTIMIZER, r"/torch/optim/optimizer\.py:wrapper$"),
)
ROLES_ON_HOST = Signs(
    (roles.PICKLING, _C10D),
    (roles.CODE, r"/torch/serialization\.py:save$"),
    (roles.ROLLOUT, r"/gymnasium/|" + _COLLECTING),
    (roles.EVALUATION, _EVALUATING),
    (roles.REWARD, r"/trl/.*:\w*reward\w*$"),
    (roles.GENERATION, r"/transformers/generation/"),
    (
        roles.ENGINE,
        r"/(deepspeed|accelerate|megatron/core|colossalai|torch/amp|torch/optim)/"
        r".*:(backward|step|unscale_|clip_grad_norm_|zero_grad)$|/torch/nn/utils/clip_grad\.py:",
    ),
    (roles.INPUT, r"/(torchdata/|nvidia/dali/|loops/fetchers\.py|accelerate/data_loader\.py|ray/data/)" + _ITERATING),
)
ROLES_OF_INFERENCE = Signs((roles.EVALUATION, _EVALUATING), (roles.ROLLOUT, r"/trl/trainer/|" + _COLLECTING))
ROLES_IN_LOADER = Signs(
    (roles.SAMPLER, r"/(stateful_)?dataloader\.py:_next_index$"),
    (roles.HANDOVER, r"/multiprocessing/(reductions\.py:|connection\.py:recv_bytes$)"),
)
ROLES_IN_COLLECTIVE = Signs((roles.METRICS, r"/logger_connector/result\.py:"))
ACTIVITIES = Signs(
    (DEBUGGING, r"/[bp]db\.py:|/(debugpy|pydevd\w*|_pydevd_bundle|ipdb|pudb)/"),
    (SAVING, r"/torch/serialization\.py:|/torch/distributed/checkpoint/|/safetensors/"),
    (COMPILING, r"/torch/(_inductor/(?!output_code|runtime/|utils)|_dynamo/convert_frame|utils/cpp_extension)"),
    (COMPILING, r"/triton/compiler/"),
    (EVALUATING, r"/loops/evaluation_loop\.py:"),
    (ASKING, r"/getpass\.py:"),
)
FRAMEWORKS = Signs(
    ("transformers", r"/transformers/trainer"),
    ("lightning", r"/lightning/pytorch/|/pytorch_lightning/"),
    ("deepspeed", r"/deepspeed/runtime/"),
)
# These settle the stage even inside a transform, as when PIL decodes at an image's first use.
STAGES = Signs(
    (COLLATE, r"/_utils/collate\.py:|/data_collator\.py:|:default_collation_fn$"),
    (
        READ,
        r"^/(tarfile|zipfile|socket|ssl|http/|urllib/|pathlib|shutil|sqlite3/)|/PIL/Image\.py:open$"
        r"|/(fsspec|s3fs|gcsfs|botocore|urllib3|requests|h5py|lmdb|zarr|tensorstore)/|/numpy/lib/_?(npyio|format)"
        r"|/webdataset/(gopen|tariterators|cache)\.py:|/streaming/base/storage/",
    ),
    (
        DECODE,
        r"^/(json/|gzip|lzma|bz2|pickle|csv|wave)|/PIL/(ImageFile\.py:.*load|\w+ImagePlugin\.py:)"
        r"|/(soundfile|imageio|tifffile|decord|av|torchcodec|pydicom)[/.]|/torchvision/io/.*:_?decode"
        r"|/webdataset/autodecode\.py:|/datasets/features/\w+\.py:.*decode",
    ),
)
FETCH = Signs((True, r"/_utils/fetch\.py:"))
THREAD_WAIT = Signs((True, r"^/(threading|queue|selectors|concurrent/futures/\w+|multiprocessing/\w+)\.py:"))
POOL = Signs((True, r"^/(concurrent/futures/|multiprocessing/pool\.py:)"))
MESSAGE_WAIT = Signs((True, r"^/(queue|multiprocessing/(queues|connection))\.py:"))
QUEUE_JOIN = Signs((True, r"^/(queue|multiprocessing/queues)\.py:join$"))
SERVER = Signs(
    (True, r"^/(socketserver\.py|grpc/_server\.py|aiohttp/web\.py|(uvicorn|hypercorn|waitress|ipykernel)/)"),
    (True, r"^/socket\.py:accept$"),
)

STEPS_AN_ENVIRONMENT = re.compile(r"env\w*(\[.*\])?\.(step|reset)\(", re.IGNORECASE)  # the interface of Gym
