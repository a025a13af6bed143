"""A balanced job with nothing to fix."""

from toy_data import RandomImages, shared_loader
from toy_models import small_cnn
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__))
    train(job, distribute(job, small_cnn()), shared_loader(job, RandomImages()))


if __name__ == "__main__":
    main()
