"""The viewer on 128 and on 1,024 ranks, one of them slow, fed generated samples by the collector's own server."""

import argparse
import multiprocessing
import random
import socket
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from figures import cpu_s, peak_mb, verdict
from generated_job import RANKS_PER_NODE, START_US, GeneratedNode
from terminal import Terminal

from ddptop.cli import screen
from ddptop.cluster.cluster import Cluster
from ddptop.cluster.pipes import Pipe
from ddptop.collect.protocol import Update, Welcome, frame
from ddptop.collect.server import Server
from ddptop.model.state import State
from ddptop.playback.timeline import Timeline
from ddptop.recording.codec import pack
from ddptop.wire.runtime import socket_address

PAST_S = 10
WARM_UP_S = 35  # from then on the model keeps the last minute beside the whole run, which is more work
MEASURED_S = 30
KEYS = 200
FED_S = WARM_UP_S + MEASURED_S + KEYS // 3


def slow_rank(nodes: int) -> int:
    return nodes * RANKS_PER_NODE * 3 // 4 + 5


def feed(folders: list[Path]) -> None:
    """Each node ticks once a second, and their ticks are spread over the second as real ones are.

    All are made beforehand: real nodes do not work on the viewer's machine.
    """
    welcomes, frames = [], []
    for index in range(len(folders)):
        node = GeneratedNode(index, len(folders), slow_rank(len(folders)))
        ticks = node.ticks(start_us=START_US + index * 1_000_000 // len(folders))
        welcomes.append(Welcome(pack(State()), pack([]), [pack(next(ticks)) for _ in range(PAST_S)], node=node.name))
        frames.append([frame(Update(next(ticks))) for _ in range(FED_S)])
    servers = [
        Server(str(folder), lambda hello, own=welcome: own, lambda *request: None)
        for folder, welcome in zip(folders, welcomes, strict=True)
    ]
    while not all(server.viewers and server.viewers[0].hello for server in servers):
        for server in servers:
            server.serve(0.001)
    due = time.monotonic()
    for second in zip(*frames, strict=True):
        for server, data in zip(servers, second, strict=True):
            due += 1 / len(servers)
            time.sleep(max(0, due - time.monotonic()))
            server.serve(0)
            server.broadcast_frame(data)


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


def measure(nodes: int) -> tuple[float, bool]:
    with tempfile.TemporaryDirectory() as parent:
        folders = [Path(parent, f"node{index + 1}") for index in range(nodes)]
        for folder in folders:
            folder.mkdir()
        feeder = multiprocessing.get_context("fork").Process(target=feed, args=(folders,), daemon=True)
        feeder.start()
        while not any(folders[-1].iterdir()) and feeder.is_alive():
            time.sleep(0.1)
        try:
            with Terminal([sys.executable, __file__, "--view", parent], 80, 24) as terminal:
                return watch(terminal, nodes)
        finally:
            feeder.kill()
            feeder.join()


def watch(terminal: Terminal, nodes: int) -> tuple[float, bool]:
    terminal.seconds_until("ms/step")
    terminal.idle(0.2)
    first_screen = terminal.screen()
    terminal.idle(WARM_UP_S)
    before_s = cpu_s(terminal.process)
    terminal.idle(MEASURED_S)
    tick_ms = 1000 * (cpu_s(terminal.process) - before_s) / MEASURED_S

    rng, keys_ms = random.Random(0), []
    for _ in range(KEYS // 4):
        for key, answer in (("2", "made at"), ("1", "ms/step"), ("j", " Rank 0"), ("k", f" Rank {slow_rank(nodes)} ")):
            terminal.idle(rng.uniform(0.1, 0.3))
            terminal.press(key)
            keys_ms.append(1000 * terminal.seconds_until(answer))

    named = f"Rank {slow_rank(nodes)} comes late" in first_screen
    print(f"\n{first_screen}\n\nThe slow rank is {'' if named else 'NOT '}on the first screen.")
    keys = f"Keys, 95th percentile (median {median(keys_ms):.0f} ms, slowest {max(keys_ms):.0f} ms)"
    met = [
        verdict("Decoding, model, findings and redraw, for each second", tick_ms, 250, "ms"),
        verdict(keys, quantiles(keys_ms, n=20)[-1], 50, "ms"),
        verdict("Peak memory", peak_mb(terminal.process), 500, "MB"),
    ]
    return tick_ms, named and all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--view", type=Path, help=argparse.SUPPRESS)
    if parent := parser.parse_args().view:
        view(parent)
        return 0
    (few_ms, few_met), (many_ms, many_met) = measure(16), measure(128)
    linear = verdict("\nGrowth of that work from 128 to 1,024 ranks", many_ms / few_ms, 8, "times")
    return 0 if few_met and many_met and linear else 1


if __name__ == "__main__":
    sys.exit(main())
