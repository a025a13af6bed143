"""`ddptop.report()`, and the examples that hand it to W&B and MLflow. Both stay on this disk, with telemetry off."""

import json
import struct

import pytest
from harness import FIXTURES, INTEGRATIONS, python

import ddptop

STALLS = FIXTURES / "format-1"


def run_example(sandbox, name, **variables):
    sandbox.env = {
        key: value for key, value in sandbox.env.items() if not key.startswith(("WANDB_", "MLFLOW_", "XDG_"))
    }
    done = sandbox.call(python(INTEGRATIONS / name, STALLS), env={"HOME": str(sandbox.folder), **variables})
    assert done.returncode == 0, done.stderr


def wandb_history(path):
    """A short run's file is a header, and then protobuf records, each behind its checksum, length and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, found = path.read_bytes(), 7, {}
    while at < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, at)
        for item in Record.FromString(data[at + 7 : at + 7 + length]).history.item:
            found[item.key or ".".join(item.nested_key)] = json.loads(item.value_json)
        at += 7 + length
    return found


def test_it_gives_what_the_command_prints(sandbox):
    assert ddptop.report(STALLS) == ddptop.report(str(STALLS)) == sandbox.report(STALLS)


def test_bad_input_raises_the_commands_message(tmp_path):
    with pytest.raises(ddptop.UserError, match="nothing does not exist"):
        ddptop.report(tmp_path / "nothing")


def test_inside_a_job_it_reports_on_that_job_among_others(sandbox):
    sandbox.start(["sleep", "600"], "other")
    script = "import ddptop, sys; print(ddptop.report()['job']['id'], 'torch' in sys.modules)"
    done = sandbox.ddptop("run", "--job", "mine", "--", *python("-c", script))
    assert (done.returncode, done.stdout) == (0, "mine False\n"), done.stderr


def test_wandb_offline(sandbox):
    quiet = {f"WANDB__DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
    run_example(sandbox, "log_to_wandb.py", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", **quiet)
    (run,), report = (sandbox.folder / "wandb").glob("offline-run-*"), ddptop.report(STALLS)
    history = wandb_history(next(run.glob("*.wandb")))
    assert history["ddptop/goodput"] == report["job"]["goodput"] and "ddptop/samples_per_s" not in history
    table = json.loads(next(run.rglob("*.table.json")).read_text())
    assert table["data"] == [[each[name] for name in table["columns"]] for each in report["findings"]] != []


def test_mlflows_local_store(sandbox):
    store, quiet = sandbox.folder / "mlruns", {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    run_example(sandbox, "log_to_mlflow.py", MLFLOW_TRACKING_URI=str(store), MLFLOW_ALLOW_FILE_STORE="true", **quiet)
    (metrics,), report = store.glob("0/*/metrics/ddptop"), ddptop.report(STALLS)
    logged = {path.name: float(path.read_text().split()[1]) for path in metrics.rglob("*") if path.is_file()}
    assert logged == {"goodput": report["job"]["goodput"], "slow-input": report["findings"][0]["cost"]}
    assert json.loads(next(store.rglob("report.json")).read_text()) == report
