"""A mesh of many ranks: in the viewer through the collectors' own server, through a shared folder, and in a report.

    python benchmarks/many_ranks.py [--only viewer|folder|report] [RANKS...]

One rank is slow, and in the end another hangs. Above 8,192 ranks the mesh has a pipeline.
"""

import argparse
import multiprocessing
import random
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from statistics import median, quantiles

import psutil
from figures import cpu_s, peak_mb, verdict
from generated_digests import HUNG_RANK, Mesh, NodeFiles, in_order
from generated_job import RANKS_PER_NODE, START_US
from jobs import read_report
from terminal import Terminal

from ddptop.cli import screen
from ddptop.feed.live.cluster import Cluster
from ddptop.feed.live.follower import Follower
from ddptop.feed.live.lead import Lead
from ddptop.feed.live.pipes import Pipe
from ddptop.feed.merge import allow_many_nodes
from ddptop.feed.timeline import Timeline
from ddptop.job.state import CACHE_VERSION, State
from ddptop.node.jobs import Job
from ddptop.node.protocol import Update, Welcome
from ddptop.node.server import Server
from ddptop.recording.codec import pack
from ddptop.wire.runtime import socket_address

WARM_UP_S = 35  # from then on the model keeps the last minute beside the whole run, which is more work
MEASURED_S = 32
KEYS = 160
HUNG_S = 20
RECORDED_S = 40
STAGES = 4

Send = Callable[[int, int, bytes], None]  # a digest: its time, its node, and itself


def mesh_of(ranks: int, seconds: int, hung_s: int) -> Mesh:
    return Mesh(ranks // RANKS_PER_NODE, STAGES if ranks > 8192 else 1, seconds, hung_s)


@contextmanager
def fed(mesh: Mesh, prepare: Callable[[], Send]) -> Iterator["Synchronized[float]"]:
    """Sends each digest at its time, from another process. Gives when the job began, once it has.

    All are made beforehand: real nodes do not work on the viewer's machine.
    """

    def feed() -> None:
        digests = in_order(mesh.digests())
        send = prepare()
        began.value = time.monotonic()
        for at_us, node, packed in digests:
            time.sleep(max(0, began.value + (at_us - START_US) / 1e6 - time.monotonic()))
            send(at_us, node, packed)
        time.sleep(HUNG_S)

    context = multiprocessing.get_context("fork")
    began = context.Value("d")
    (feeder := context.Process(target=feed)).start()
    try:
        yield began
    finally:
        feeder.kill()
        feeder.join()


def serve(folders: list[Path]) -> Send:
    def welcome(folder: Path, hello: object) -> Welcome:
        return Welcome(pack(State()), pack([]), node=folder.name, version=CACHE_VERSION)

    def send(at_us: int, node: int, packed: bytes) -> None:
        servers[node].serve(0)
        servers[node].broadcast(Update(digest=packed), of_digests=True)

    servers = [Server(str(folder), partial(welcome, folder), lambda *request: None) for folder in folders]
    while not all(server.viewers and server.viewers[0].hello for server in servers):
        for server in servers:
            server.serve(0)
    return send


def connect(folder: Path) -> Pipe:
    connection = socket.socket(socket.AF_UNIX)
    with socket_address(str(folder)) as address:
        connection.connect(address)
    return Pipe(connection)


def view(parent: Path) -> None:
    """As `ddptop attach --hosts` does, with sockets in place of ssh."""
    cluster = Cluster({folder.name: partial(connect, folder) for folder in parent.iterdir()}, detailed=True)
    cluster.connect()
    screen.show(Timeline(cluster))


def viewer(ranks: int) -> list[bool]:
    mesh = mesh_of(ranks, WARM_UP_S + MEASURED_S + KEYS // 4 + 5, HUNG_S)
    with tempfile.TemporaryDirectory() as parent:
        folders = [Path(parent, f"node{index + 1}") for index in range(mesh.nodes)]
        for folder in folders:
            folder.mkdir()
        with fed(mesh, partial(serve, folders)) as began:
            while not any(folders[-1].iterdir()):
                time.sleep(0.1)
            with Terminal([sys.executable, __file__, "--view", parent], 80, 24) as terminal:
                return watch(terminal, mesh, began)


def watch(terminal: Terminal, mesh: Mesh, began: "Synchronized[float]") -> list[bool]:
    terminal.seconds_until(f"Rank {mesh.slow_rank} is a straggler")
    named_s = time.monotonic() - began.value
    terminal.idle(began.value + WARM_UP_S - time.monotonic())
    before_s = cpu_s(terminal.process)
    terminal.idle(MEASURED_S)
    work_ms = 1000 * (cpu_s(terminal.process) - before_s) / MEASURED_S
    print(terminal.screen())
    keys_ms = press_keys(terminal)
    keys = f"Keys, 99th percentile (median {median(keys_ms):.0f} ms, slowest {max(keys_ms):.0f} ms)"
    terminal.seconds_until(f"Rank {HUNG_RANK}'s worker")
    return [
        verdict(
            "The hang is named after", time.monotonic() - began.value - (mesh.hung_at_us - START_US) / 1e6, 10, "s"
        ),
        verdict("The slow rank is named after", named_s, 10, "s"),
        verdict("Work for each second", work_ms, 100 if mesh.nodes <= 128 else 500, "ms"),
        verdict(keys, quantiles(keys_ms, n=100, method="inclusive")[-1], 50, "ms"),
        verdict("Peak memory", peak_mb(terminal.process), 1000, "MB"),
    ]


def press_keys(terminal: Terminal) -> list[float]:
    rng, keys_ms = random.Random(0), []
    for _ in range(KEYS // 4):
        for key, answer in (("2", "made at"), ("1", "ms/step"), ("j", "▸"), ("k", "▸")):
            terminal.idle(rng.uniform(0.1, 0.3))
            terminal.press(key)
            keys_ms.append(1000 * terminal.seconds_until(answer))
    return keys_ms


def write(folder: Path, mesh: Mesh) -> Send:
    files = [NodeFiles(folder, mesh.node(index), START_US) for index in range(mesh.nodes)]
    return lambda at_us, node, packed: files[node].append(at_us, packed)


def folder(ranks: int) -> list[bool]:
    """This process follows the folder as the launcher that leads does, and saves its summaries."""
    mesh, here = mesh_of(ranks, WARM_UP_S + 100, HUNG_S), psutil.Process()
    with tempfile.TemporaryDirectory() as path, fed(mesh, partial(write, Path(path), mesh)) as began:
        while not began.value:
            time.sleep(0.1)
        follower = Follower(Job("generated", "", "node1", 0, 0, recording=path), Lead(Path(path), is_first=True))
        time.sleep(WARM_UP_S)
        before_s, ages_s, names = sum(here.cpu_times()[:2]), [], []
        while "hang/stuck-worker" not in names and (job_s := time.monotonic() - began.value) < mesh.seconds + HUNG_S:
            assert follower.seen is not None
            ages_s.append(job_s - (follower.seen.diagnosis.snapshot.at_us - START_US) / 1e6)
            names = [finding.name for finding in follower.seen.diagnosis.findings]
            if job_s < mesh.seconds:
                work = (sum(here.cpu_times()[:2]) - before_s) / max(1, job_s - WARM_UP_S)
            time.sleep(0.1)
        follower.stop(0)
        print(names, follower.seen and follower.seen.notices)
        return [
            verdict(f"The verdict's age at most (median {median(ages_s):.1f} s)", max(ages_s), 10, "s"),
            verdict("The hang is named after", job_s - (mesh.hung_at_us - START_US) / 1e6, 10, "s"),
            verdict("The leading launcher's time", 100 * work, 10, "% of a core"),
            verdict("Its peak memory", peak_mb(here), 1000, "MB"),
        ]


def report(ranks: int) -> list[bool]:
    """Nobody has joined the nodes before."""
    mesh = mesh_of(ranks, RECORDED_S, 0)
    with tempfile.TemporaryDirectory() as path:
        send = write(Path(path), mesh)
        for digest in in_order(mesh.digests()):
            send(*digest)
        began = time.perf_counter()
        found = read_report(Path(path))
        took_s = time.perf_counter() - began
    named = [each["ranks"] for each in found["findings"] if each["ranks"]] == [[mesh.slow_rank]]
    print(f"It {'names' if named else 'does NOT name'} the slow rank, with the notices {found['notices']}.")
    return [named, verdict(f"`report --json` on {RECORDED_S} s", took_s, 10, "s")]


def main() -> int:
    parts = {viewer: [1024, 12_288], folder: [12_288], report: [8192]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    parser.add_argument("--view", type=Path, help=argparse.SUPPRESS)
    options, met = parser.parse_args(), []
    if options.view:
        view(options.view)
        return 0
    allow_many_nodes(0)
    for part, sizes in parts.items():
        for ranks in options.ranks or sizes if options.only in (None, part.__name__) else ():
            print(f"\n{ranks:,} ranks: {part.__name__}")
            met += part(ranks)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
