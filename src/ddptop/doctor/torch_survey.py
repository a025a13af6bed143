"""Prints what torch can do here, as JSON. It runs in the training environment, which may not hold ddptop."""

import json
import platform


def main() -> None:
    import torch

    distributed = torch.distributed.is_available()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    survey = {
        "python": platform.python_version(),
        "version": str(torch.__version__),
        "cuda": torch.version.cuda or torch.version.hip,
        "gpus": gpus,
        "nccl": distributed and torch.distributed.is_nccl_available(),
        "gloo": distributed and torch.distributed.is_gloo_available(),
        "kineto": torch.profiler.kineto_available(),
    }
    print(json.dumps(survey))


if __name__ == "__main__":
    main()
