"""The last of three pipeline stages has six of the model's nine layers."""

from pipeline_loop import train
from training_loop import join, parse_options

if __name__ == "__main__":
    job = join(parse_options(__doc__, fix="give each stage three layers"))
    train(job, [3, 3, 3] if job.fixed else [2, 1, 6], microbatches=16, rows=128)
