"""Today's rules, over recordings and traces from one NVIDIA H100, with torch 2.11 and NCCL 2.28.

Most jobs are those of `benchmarks/gpu_jobs/`. The `nccl-` ones are from `tests/cuda/`, with both ranks on that GPU and
other jobs beside them. The `everyday-` ones train models of torchvision, Transformers and PEFT with random weights.
The answers that ddptop misses are listed here and in `docs/contributing/accuracy.md`.
"""

import memory_cases
import pytest
from gpu_recordings import ANSWERS, FAULTY, readers
from hardware import POINTS_OF_COMPUTE, Run, gain_of, is_near, marked_line
from harness import FIXTURES, finding, warnings_of
from jobs import label

import ddptop

RECORDINGS = FIXTURES / "h100"
report_of, figures_of = readers(RECORDINGS)
OTHER_CAUSE = {"moe_lm": "idle-gpu/launch-bound"}
MISSED_GAINS = {"patch_vit", "protein_mlm", "long_context"}
MISSED_COMPUTE = {"pairwise_loss", "zeros_on_cpu"}


def finding_of(job):
    return next(found for found in report_of(job)["findings"] if label(found) == OTHER_CAUSE.get(job, ANSWERS[job][0]))


def warned(name):
    return [label(found) for found in warnings_of(report_of(name))]


@pytest.mark.parametrize("job", FAULTY)
def test_a_fault_gets_its_cause_and_line_and_no_other_warning(job):
    found = finding_of(job)
    assert 0 <= marked_line(job) - found["where"]["line"] <= ANSWERS[job][1]
    assert set(warned(job)) <= {label(found)}


def test_launches_among_syncs_get_the_fix_for_the_syncs_and_not_cuda_graphs():
    found = finding_of("moe_lm")
    assert "192 times a step" in found["summary"] and "sort once" in found["fix"] and "compile" not in found["fix"]


def test_a_fixed_or_healthy_job_gets_no_warning_unless_its_loop_of_launches_is_left():
    names = [f"{job}-fixed" if job in FAULTY else job for job in ANSWERS]
    assert {name: warned(name) for name in names if warned(name)} == {"patch_vit-fixed": ["idle-gpu/launch-bound"]}


def test_the_predicted_gain_is_near_the_real_one():
    gains = {job: gain_of(Run(figures_of(job), report_of(job)), figures_of(f"{job}-fixed")) for job in FAULTY}
    assert {job for job in FAULTY if not is_near(job, finding_of(job)["cost"], gains[job])} == MISSED_GAINS


def test_compute_is_the_time_of_the_kernels_in_a_trace():
    def error(job):
        (rank,) = report_of(job)["ranks"]
        kernels_s = figures_of(job)["kernel_ms"] * rank["steps"] / 1000
        return abs(rank["seconds"]["compute"] - kernels_s) / rank["seconds"]["total"]

    assert {job for job in ANSWERS if error(job) > POINTS_OF_COMPUTE} == MISSED_COMPUTE
    assert max(map(error, MISSED_COMPUTE)) < 0.14


def test_the_time_lost_in_a_step_does_not_shrink_with_a_long_first_step():
    said_ms = int(finding_of("window_sr")["summary"].partition("idle for ")[2].split()[0])
    saved_ms = figures_of("window_sr")["ms_per_step"] - figures_of("window_sr-fixed")["ms_per_step"]
    assert said_ms == pytest.approx(saved_ms, rel=0.1)


@pytest.mark.parametrize("job", ["click_model", "molecule_gnn", "heat_pinn", "long_context", "odd_vocabulary"])
def test_the_probes_time_behind_a_busy_gpu_is_no_overhead(job):
    assert report_of(job)["job"]["overhead"] < 0.03


@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        *((name, []) for name in ("resnet", "gpt2", "fsdp2", "trainer", "compiled", "graphed")),
        ("resnet_jpeg", ["slow-input/too-few-workers"]),
        ("gpt2_fp32", ["inefficient/precision"]),
        ("lora", ["idle-gpu/launch-bound"]),
        ("generate", ["idle-gpu/launch-bound"]),
    ],
)
def test_an_everyday_job_is_warned_only_of_its_fault(name, warnings):
    assert warned(f"everyday-{name}") == warnings


def test_the_workers_that_would_keep_up_go_by_the_steps_after_cudnns_tuning():
    """A batch takes a worker 419 ms, and the GPU under 40 ms."""
    assert "num_workers=13" in finding(report_of("everyday-resnet_jpeg"), "slow-input")["fix"]


@pytest.mark.parametrize(
    ("name", "cause", "ranks", "source"),
    [
        ("frozen", "missing-rank", [1], "the frozen rank"),
        ("frozen-fsdp", "missing-rank", [1], "the frozen rank"),
        ("gil-held", "missing-rank", [1], "the frozen rank"),
        ("functional", "missing-rank", [1], "before the functional collective"),
        ("dense", "missing-rank", [1], "stall"),
        ("skip", "mismatched-collective", [1], "the metric"),
        ("extra", "mismatched-collective", [1], "the extra collective"),
        ("both-receive", "mismatched-collective", [0, 1], "the receive"),
    ],
)
def test_a_hang_under_nccl_has_its_rank_and_line(name, cause, ranks, source):
    found = finding(report_of(f"nccl-{name}"), "hang")
    assert (found["cause"], found["ranks"], found["where"]["source"].partition("# ")[2]) == (cause, ranks, source)


@pytest.mark.parametrize(("name", "op"), [("frozen-fsdp", "all_gather"), ("gil-held", "")])
def test_the_collective_is_the_one_that_nccls_watchdog_named_and_not_the_hosts_latest(name, op):
    (call,) = finding(report_of(f"nccl-{name}"), "hang")["evidence"]["collectives"]
    assert (call["op"], call["seq"]) == (op, 362)


@pytest.mark.parametrize("name", ["skip", "extra"])
def test_ranks_diverge_at_the_gpus_step_and_not_the_hosts(name):
    assert finding(report_of(f"nccl-{name}"), "hang")["evidence"]["step"] == 30


def test_each_receive_is_listed_with_its_own_peer(sandbox):
    text = sandbox.ddptop("report", RECORDINGS / "nccl-both-receive").stdout
    assert "Rank 0 is in recv from rank 1" in text and "Rank 1 is in recv from rank 0" in text


def test_an_abort_in_a_collective_is_put_down_to_nccls_watchdog():
    assert "the cause may be on another rank" in finding(report_of("nccl-aborted"), "crash")["fix"]


@pytest.mark.parametrize("case", ["plain", "amp", "lora", "checkpointing", "expandable", "async"])
def test_the_parts_of_gpu_memory_are_the_jobs_own_count(case):
    assert memory_cases.worst_error(report_of(f"memory-{case}"), figures_of(f"memory-{case}")) < memory_cases.ERROR


@pytest.mark.parametrize(
    "case", ["list-of-outputs", "fragments", "large-batch", "eval-with-graphs", "other-process", "much-state"]
)
def test_a_fault_of_gpu_memory_gets_its_change(case):
    assert memory_cases.said(report_of(f"memory-{case}")) == memory_cases.wanted(case)


def test_no_room_for_cudas_context_is_no_fault_of_the_model():
    assert "another process" in finding(report_of("memory-no-context"), "crash")["fix"]


@pytest.mark.parametrize(
    ("job", "function"), [("chat_sft", "train_step"), ("weather_emulator", "to"), ("window_sr", "region_mask")]
)
def test_a_trace_gets_the_same_cause_as_the_recording(job, function):
    (found,) = warnings_of(ddptop.report(RECORDINGS / "traces" / f"{job}.json.gz"))
    assert (label(found), found["where"]["function"]) == (ANSWERS[job][0], function)


def test_a_healthy_jobs_trace_gets_no_finding():
    assert ddptop.report(RECORDINGS / "traces" / "heat_pinn.json.gz")["findings"] == []
