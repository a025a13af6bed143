"""Prefetched batches nearly fill a 64 MB /dev/shm, Docker's default. The demo mounts a private one."""

import os
import shlex
import subprocess
import sys

from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train

INSIDE = "DEMO_HAS_PRIVATE_SHM"
UNSHARE = ["unshare", "--mount", "--map-current-user", "--keep-caps", "sh", "-c"]
# The old folders stay in view, as a launcher or a profiler may be using one to talk to this job.
MOUNT = """(
    cd /dev/shm && mount -t tmpfs -o size=64m tmpfs /dev/shm || exit
    for folder in */; do
        if [ -d "$folder" ]; then
            mkdir "/dev/shm/$folder" && mount --no-canonicalize --bind "$folder" "/dev/shm/$folder"
        fi
    done
    exit 0
)"""


def restart_with_private_shm() -> None:
    try:
        subprocess.run([*UNSHARE, MOUNT], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        print("Skipped: this demo mounts its own small /dev/shm, and `unshare` may not do that here.")
        sys.exit(0)
    script = f"{MOUNT} && exec {shlex.join([sys.executable, *sys.argv])}"
    os.execvpe(UNSHARE[0], [*UNSHARE, script], {**os.environ, INSIDE: "1"})


def main() -> None:
    options = parse_options(__doc__, fix="prefetch 2 batches per worker instead of 29")
    if INSIDE not in os.environ:
        restart_with_private_shm()
    job = join(options)
    images = RandomImages(side=74)  # 1 MB a batch
    loader = shared_loader(job, images, num_workers=2, prefetch_factor=2 if job.fixed else 29, pin_memory=False)
    train(job, distribute(job, Offloaded()), loader)


if __name__ == "__main__":
    main()
