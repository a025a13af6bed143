"""The collector rests beside a healthy job, and misses nothing for it."""

from harness import PATIENCE_S, finding, python, until

from ddptop.findings.diagnose import diagnose
from ddptop.playback.cursor import Cursor
from ddptop.playback.opening import open_recording
from ddptop.present.report import report
from ddptop.recording.reader import Recording

JOB = """
import os, time, torch

def collate(indices):
    while torch.utils.data.get_worker_info().id == 1 and os.path.exists("stall"):
        time.sleep(0.2)
    return torch.ones(1)

model = torch.nn.Linear(1, 1)
model.register_forward_hook(lambda *_: time.sleep(0.25))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step, batch in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=2, collate_fn=collate), 1):
    model(batch).backward()
    optimizer.step()
    if os.path.exists("finish"):
        break
print(step)
"""


def test_a_worker_that_stops_in_a_calm_job_is_named_with_its_line(sandbox):
    def last_ticks():
        recording = Recording(sandbox.recording())
        return [tick for node in recording.nodes(0) for tick in recording.ticks(0, node, 0)][-3:]

    (sandbox.folder / "job.py").write_text(JOB)
    run = sandbox.start(python("job.py"))
    until(lambda: sum(tick.calm for tick in last_ticks()) == 3, "calm ticks", every_s=1)
    (sandbox.folder / "stall").touch()
    until(lambda: "Hung for" in sandbox.read("job.err"), "the launcher to tell of the hang")
    found = sandbox.report_when(lambda latest: (finding(latest, "hang") or {}).get("where"))["findings"][0]
    assert (found["cause"], found["workers"], found["where"]["function"]) == ("stuck-worker", [1], "collate")
    assert not any(tick.calm for tick in last_ticks())

    (sandbox.folder / "finish").touch()
    (sandbox.folder / "stall").unlink()
    assert run.wait(PATIENCE_S) == 0
    last, player = sandbox.report(sandbox.recording()), Cursor(open_recording(sandbox.recording()))
    assert last["ranks"][0]["steps"] == int(sandbox.read("job.out"))
    while player.step():
        pass
    assert report(diagnose(player.model.snapshot())) == last
