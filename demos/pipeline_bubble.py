"""Three equal pipeline stages get a step in only two microbatches, so each mostly waits for the others."""

from pipeline_loop import train
from training_loop import join, parse_options

if __name__ == "__main__":
    job = join(parse_options(__doc__, fix="split each step into eight microbatches"))
    train(job, [3, 3, 3], microbatches=8 if job.fixed else 2)
