"""One worker augments images flat out while other cores are free."""

from toy_data import AugmentedImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="use 2 workers"))
    loader = shared_loader(job, AugmentedImages(), num_workers=2 if job.fixed else 1)
    train(job, distribute(job, Offloaded()), loader)


if __name__ == "__main__":
    main()
