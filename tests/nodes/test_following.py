"""The launcher's merge of a shared folder, fed by the simulator."""

from dataclasses import replace

import pytest
from harness import PATIENCE_S, until
from simulator import START_US, Fault, Job, Run

from ddptop.feed.cursor import Cursor
from ddptop.feed.live.follower import Follower
from ddptop.feed.live.lead import Lead
from ddptop.feed.opening import open_recording
from ddptop.findings.diagnose import diagnose
from ddptop.node import jobs
from ddptop.recording.writer import Writer
from ddptop.wire.samples import Tick


@pytest.mark.parametrize("off_s", [420, -420])
def test_a_wrong_clock_that_only_collectives_show_is_set_right_after_a_long_start_up(tmp_path, off_s):
    training = Run(Job(data=2, ranks_per_node=1, fault=Fault("freeze", (1,)))).ticks(20_000_000)
    start_up = [
        Tick(each.node, each.at_us - s * 10**6, job=each.job) for s in range(70, 0, -1) for each in training[:2]
    ]
    writers = {each.node: Writer(tmp_path, each.node, 1 << 40) for each in training[:2]}
    follower = Follower(
        jobs.Job("simulated", "", "node0", 0, 0, recording=str(tmp_path)), Lead(tmp_path, is_first=True)
    )
    for ticks in (start_up[:10], start_up[10:], training):
        for tick in ticks:
            writers[tick.node].write(replace(tick, at_us=tick.at_us + off_s * 10**6 * (tick.node == "node1")))
        assert all(each.flush(PATIENCE_S) for each in writers.values())
        last_us = max(each.at_us for each in ticks if each.node == "node0")
        until(lambda us=last_us: follower.seen and follower.seen.diagnosis.snapshot.nodes["node0"].at_us == us)
    follower.stop(0)
    for writer in writers.values():
        writer.close(PATIENCE_S)

    (cursor := Cursor(open_recording(tmp_path))).seek_end()
    for diagnosis in (diagnose(cursor.model.snapshot()), follower.seen.diagnosis):
        assert abs(diagnosis.snapshot.at_us - START_US - 20_000_000) < 2_000_000
        assert [(each.code, each.ranks) for each in diagnosis.findings] == [("hang", [1])]
