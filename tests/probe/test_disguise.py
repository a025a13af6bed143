"""To the job, whatever the probe has replaced looks as it did."""

import json
from pathlib import Path

from harness import python

HERE = Path(__file__).parent


def test_every_patched_name_has_its_signature_pickles_by_name_and_is_inherited_as_before(sandbox):
    sandbox.record(python(HERE / "patched_names_job.py", "probed.json"))
    done = sandbox.call(python(HERE / "patched_names_job.py", "bare.json", "probed.json"))
    assert done.returncode == 0, done.stderr
    probed, bare = (json.loads(sandbox.read(f"{name}.json")) for name in ("probed", "bare"))
    found = {name for *_, name in probed["names"]}
    assert found >= {"__call__", "__next__", "init_process_group", "allreduce", "wait", "_rebuild_buckets", "replay"}
    assert {name: looks for name, looks in probed["looks"].items() if looks != bare["looks"][name]} == {}
    assert probed["traced"] == bare["traced"] != {}
    assert probed["mentions"] == [False, False]


def test_a_process_group_that_is_written_in_python_works_as_without_the_probe(sandbox):
    bare = sandbox.call(python(HERE / "python_group_job.py"))
    assert (bare.returncode, len(bare.stdout.splitlines())) == (0, 4), bare.stderr
    report = sandbox.record(python(HERE / "python_group_job.py"))
    assert sandbox.last.stdout == bare.stdout
    assert "Probe: timing the collectives of Group is off: it is written in Python" in report["notices"]


def test_a_torch_function_mode_hears_of_the_jobs_own_calls_alone(sandbox):
    script = (
        "import torch\n"
        "class Told(torch.overrides.TorchFunctionMode):\n"
        "    def __torch_function__(self, function, types, args=(), kwargs=None):\n"
        "        print(function.__name__)\n"
        "        return function(*args, **kwargs or {})\n"
        "model, loader = torch.nn.ReLU(), torch.utils.data.DataLoader(torch.ones(6, 2), 2)\n"
        "with Told():\n"
        "    for batch in loader: model(batch)\n"
    )
    bare = sandbox.call(python("-c", script)).stdout
    sandbox.record(python("-c", script))
    assert sandbox.last.stdout == bare != ""
