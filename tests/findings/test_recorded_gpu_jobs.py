"""Today's rules, over recordings of the jobs in `benchmarks/gpu_jobs/`. `make hardware` made them, on the stand-in."""

import json

import pytest
from gpu_recordings import ANSWERS, FAULTY, readers
from hardware import (
    KNOWN_ERRORS,
    POINTS_OF_COMPUTE,
    Run,
    gain_of,
    is_near,
    marked_line,
)
from harness import FIXTURES, warnings_of
from jobs import label
from simulated_jobs import model_of

import ddptop
from ddptop.feed.opening import open_recording
from ddptop.findings.diagnose import diagnose
from ddptop.present.report_json import report

RECORDINGS = FIXTURES / "stand-in"
report_of, figures_of = readers(RECORDINGS)
FIXED = [job for job in FAULTY if job not in ("moe_lm", "protein_mlm")]  # their fixes need real values, and 8 cores


def finding_of(job):
    return next(found for found in report_of(job)["findings"] if label(found) == ANSWERS[job][0])


@pytest.mark.parametrize("job", FAULTY)
def test_a_fault_gets_its_cause_and_line_and_no_other_warning(job):
    found = finding_of(job)
    assert 0 <= marked_line(job) - found["where"]["line"] <= ANSWERS[job][1]
    assert [other for other in warnings_of(report_of(job)) if other is not found] == []


@pytest.mark.parametrize("name", [*(f"{job}-fixed" for job in FIXED), *(job for job in ANSWERS if job not in FAULTY)])
def test_a_fixed_or_healthy_job_gets_no_warning(name):
    assert warnings_of(report_of(name)) == []


@pytest.mark.parametrize("job", FIXED)
def test_the_predicted_gain_is_near_the_real_one(job):
    gain = gain_of(Run(figures_of(job), report_of(job)), figures_of(f"{job}-fixed"))
    assert is_near(job, finding_of(job)["cost"], gain)


@pytest.mark.parametrize("job", [job for job in ANSWERS if job != "dense_detector"])  # its trace holds no tuning
def test_compute_is_the_time_of_the_kernels_in_a_trace(job):
    (rank,) = report_of(job)["ranks"]
    kernels_s, seconds = figures_of(job)["kernel_ms"] * rank["steps"] / 1000, rank["seconds"]
    assert seconds["compute"] == pytest.approx(
        kernels_s, abs=KNOWN_ERRORS.get(job, POINTS_OF_COMPUTE) * seconds["total"]
    )


@pytest.mark.parametrize(
    ("job", "kind"),
    [("window_sr", "code"), ("patch_vit", "sync"), ("chat_sft", "allocator"), ("deep_convnet", "launch")],
)
def test_host_time_is_split_by_its_cause(job, kind):
    (rank,) = report_of(job)["ranks"]
    split = rank["host_seconds"]
    assert sum(split.values()) == pytest.approx(rank["seconds"]["host"], abs=0.01)
    assert max(split, key=split.get) == kind


def test_a_thread_that_holds_the_gil_is_listed():
    thread = report_of("protein_mlm")["ranks"][0]["threads"][0]
    assert (thread["where"]["line"], thread["cpu_pct"] > 50) == (marked_line("protein_mlm"), True)


def test_mfu_is_against_the_peak_of_the_type_or_the_one_that_is_given(sandbox):
    float32, tf32 = (report_of(name)["job"] for name in ("click_model", "click_model-fixed"))
    assert (float32["tflops"] / float32["mfu"], tf32["tflops"] / tf32["mfu"]) == pytest.approx((67, 495), rel=0.01)
    given = json.loads(sandbox.ddptop("report", RECORDINGS / "click_model", "--json", "--peak-tflops", 200).stdout)
    assert given["job"]["mfu"] == pytest.approx(float32["tflops"] / 200, abs=0.001)


def test_the_activity_of_a_card_that_has_gpm_is_reported():
    (gpu,) = ddptop.report(RECORDINGS / "click_model")["ranks"][0]["gpus"]
    assert (gpu["sm_pct"] > 90, gpu["tensor_pct"]) == (True, None)


def test_padding_is_the_share_of_zeros_in_the_mask():
    assert report_of("padded_batches")["job"]["padding"] == pytest.approx(1 - 175.5 / 512, abs=0.01)


def test_reading_the_gpus_values_for_a_batch_is_no_slow_input():
    assert [label(found) for found in report_of("batch_lengths")["findings"]] == ["idle-gpu/sync"]


def test_a_pause_before_quick_calls_is_a_stall_though_no_stack_was_taken_in_it():
    (stalls,) = ddptop.report(FIXTURES / "jobs" / "quick-calls")["incidents"]
    assert (stalls["kind"], stalls["count"]) == ("host", 4)


def test_idle_time_that_ddptops_own_hooks_can_explain_is_no_warning():
    model = model_of(open_recording(RECORDINGS / "patch_vit").ticks(0))
    (before,) = warnings_of(report(diagnose(model.snapshot())))
    model.state.ranks[0].probe_share = 0.1
    found = report(diagnose(model.snapshot()))
    assert warnings_of(found) == [] and "hooks" not in before["summary"]
    assert "Up to 10% of the time is lost to ddptop's own hooks." in found["findings"][0]["summary"]
