"""Tells how torch's functions look to a job. Usage: patched_names_job.py OUT [NAMES]

Without NAMES, it looks through all of torch for those that the probe has replaced.
"""

import contextlib
import inspect
import json
import pickle
import sys
import zipfile

import cloudpickle
import torch
import torch._dynamo
import torch.distributed as dist

with contextlib.suppress(ImportError):
    import torchdata.stateful_dataloader  # noqa: F401


def is_ours(value):
    origin = value.__globals__.get("__name__") if inspect.isfunction(value) else type(value).__module__
    return str(origin).startswith("_ddptop")


def patched_names():
    for module_name, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if module_name.startswith("torch") else ():
            if is_ours(value):
                yield module_name, None, name
            elif issubclass(type(value), type):
                yield from ((module_name, name, method) for method, each in vars(value).items() if is_ours(each))


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except Exception as error:  # noqa: BLE001
        return type(error).__name__


def looks(function):
    def without_addresses(text):
        return [word for word in text.split() if "0x" not in word]

    ways = (inspect.signature, inspect.getfullargspec, inspect.getdoc, pickle.dumps, cloudpickle.dumps)
    names = [getattr(function, name, None) for name in ("__name__", "__qualname__", "__module__")]
    return [*names, *(without_addresses(outcome(way, function)) for way in ways)]


def describe(module_name, class_name, name):
    owner = sys.modules[module_name]
    if class_name is None:
        return looks(getattr(owner, name))
    owner = getattr(owner, class_name)
    return looks(getattr(owner, name)), looks(getattr(type("Heir", (owner,), {}), name))


def traced_files():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    torch.jit.trace(model, torch.ones(2)).save("traced.pt")
    with zipfile.ZipFile("traced.pt") as archive:
        return {name: repr(archive.read(name)) for name in archive.namelist() if "code/" in name}


torch.manual_seed(0)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
replica = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
replica(torch.ones(1)).sum().backward()  # which leaves one hook in place that is there for a few steps only
names = json.loads(open(sys.argv[2]).read())["names"] if sys.argv[2:] else list(patched_names())  # noqa: SIM115
seen = {
    "names": names,
    "looks": {".".join(filter(None, each)): describe(*each) for each in names},
    "traced": traced_files(),
    "mentions": [b"ddptop" in cloudpickle.dumps(each) for each in (replica.module.__call__, lambda: dist.barrier())],
}
with open(sys.argv[1], "w") as file:
    json.dump(seen, file)
