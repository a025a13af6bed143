"""Log ddptop's verdict to Weights & Biases: python log_to_wandb.py JOB_OR_PATH"""

import sys

import wandb

import ddptop

report = ddptop.report(sys.argv[1])
job = report["job"]
figures = {name: job[name] for name in ("goodput", "samples_per_s", "tokens_per_s")}
columns = ["severity", "code", "cause", "cost", "summary", "fix"]
findings = wandb.Table(columns, [[finding[name] for name in columns] for finding in report["findings"]])

with wandb.init(project="ddptop", name=job["id"]) as run:
    run.log({f"ddptop/{name}": value for name, value in figures.items() if value is not None})
    run.log({"ddptop/findings": findings})
