"""Log ddptop's verdict to MLflow: python log_to_mlflow.py JOB_OR_PATH"""

import sys

import mlflow

import ddptop

report = ddptop.report(sys.argv[1])
job = report["job"]
figures = {name: job[name] for name in ("goodput", "samples_per_s", "tokens_per_s")}
for finding in reversed(report["findings"]):  # of those with one code, the worst stays
    figures[f"cost/{finding['code']}"] = finding["cost"]

with mlflow.start_run(run_name=job["id"]):
    mlflow.log_metrics({f"ddptop/{name}": value for name, value in figures.items() if value is not None})
    mlflow.log_dict(report, "ddptop/report.json")
