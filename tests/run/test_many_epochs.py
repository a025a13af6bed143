"""New workers for each of many epochs leave nothing behind, in the rank or in the collector."""

import psutil
from harness import PATIENCE_S, SOAK, python, until

EPOCHS = 1000 if SOAK else 100
JOB = f"""
import os, time, torch
loader = torch.utils.data.DataLoader([1, 2], num_workers=1, collate_fn=list, multiprocessing_context="fork")
for name, epochs in (("warm", 30), ("done", {EPOCHS - 30})):
    for _ in range(epochs):
        assert list(loader) == [[1], [2]]
    print(name, flush=True)
    while not os.path.exists(name):
        time.sleep(0.05)
"""
SLACK_BYTES = 4 << 20


def test_many_epochs_leak_no_files_descriptors_threads_or_memory(sandbox):
    def at_rest(name, steps):
        until(lambda: name in sandbox.read("job.out"), name, 4 * PATIENCE_S)
        report = sandbox.report_when(lambda report: report["ranks"] and report["ranks"][0]["steps"] == steps)
        until(lambda: len(list(sandbox.runtime.glob("*/[0-9]*"))) == 3, "the rank's own three files to be all")
        return psutil.Process(report["ranks"][0]["pid"]), sandbox.collector()

    def held(process):
        return process.num_fds(), process.num_threads(), process.memory_info().rss

    run = sandbox.start(python("-c", JOB))
    before = [held(process) for process in at_rest("warm", 60)]
    (sandbox.folder / "warm").touch()
    for process, (fds, threads, size) in zip(at_rest("done", 2 * EPOCHS), before, strict=True):
        limits = (fds + 3, threads + 3, size + SLACK_BYTES)  # a reading may be in progress
        until(lambda process=process, limits=limits: all(map(int.__le__, held(process), limits)), f"at most {limits}")
    (sandbox.folder / "done").touch()
    assert run.wait(PATIENCE_S) == 0
