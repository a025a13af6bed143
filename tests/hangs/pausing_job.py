"""Jobs that stand still for long, alive or not. The argument names one. Files in the current folder steer them."""

import ctypes
import http.server
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


def going_on():
    """Until the test has seen what it waits for."""
    return not Path("go-on").exists()


def download():
    """Into memory, from a thread that is too quiet to count: 30 kB a second."""
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())

    def serve():
        with server.accept()[0] as connection:
            while going_on():
                connection.sendall(bytes(3000))
                time.sleep(0.1)

    threading.Thread(target=serve, daemon=True).start()
    client.recv(1 << 30, socket.MSG_WAITALL)  # downloads


def computing():
    while going_on():
        sum(range(1_000_000))


def write():
    with open("written", "wb", 0) as file:
        while going_on():
            file.write(bytes(20_000))
            time.sleep(0.2)


def thread_writes():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write).result()


def child_writes():
    subprocess.run(["sh", "-c", "until [ -e go-on ]; do head -c 20000 /dev/zero >written; sleep 0.2; done"], check=True)


def logs():
    while going_on():
        print("scored", flush=True)
        time.sleep(3)


def polls():
    while going_on():
        time.sleep(0.5)  # polls


def deadlock():
    (lock := threading.Lock()).acquire()
    lock.acquire()  # deadlocks


def heartbeat():
    """As a tracker's thread does, in a hung job too."""
    with open("heartbeat", "wb", 0) as file:
        while True:
            file.write(Path("/proc/self/status").read_bytes()[:200])
            time.sleep(1)


class Shards(IterableDataset):
    def __iter__(self):
        for index in range(10_000):
            if index == 20 and dist.get_rank() == len(PAUSES) - 1:
                download()
            yield torch.ones(4)


def train_and_evaluate(batches, between_steps):
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda *_: time.sleep(0.02))
    model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches, 1):
        model(batch).sum().backward()
        optimizer.step()
        between_steps.get(step, int)()


PAUSES = [int, download, computing, thread_writes, child_writes, logs, polls, int]  # the last rank's worker pauses


def pausing_rank(rank):
    threading.Thread(target=heartbeat, daemon=True).start()
    loader = DataLoader(Shards(), num_workers=int(rank == len(PAUSES) - 1))
    train_and_evaluate(loader, {20: PAUSES[rank], 30: deadlock})


def every_pause():
    """Each rank pauses in its own way while rank 0 waits. Later all of them deadlock."""
    import forked

    forked.run(pausing_rank, len(PAUSES))


def serves():
    """Trains, and then waits for requests: for more to train on, and at last for inference."""
    requests, model = queue.Queue(), nn.Linear(4, 4).eval()
    threading.Thread(target=lambda: [requests.put(open("requests").read()) for _ in range(3)], daemon=True).start()  # noqa: SIM115
    requests.put(20)
    while count := int(requests.get()):
        train_and_evaluate(torch.ones(count, 4), {})
    with torch.no_grad():
        while count := int(requests.get()):
            model(torch.ones(count, 4))


def serving_rank(rank):
    """Rank 0 waits for a request by HTTP while rank 1 waits for it. Afterwards both deadlock, outside any loop."""
    requests, lock = queue.Queue(), threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()
            requests.put(self.path)

    train_and_evaluate(torch.ones(20, 4), {})
    if rank == 0:
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        Path("port").write_text(str(server.server_port))
    dist.broadcast_object_list([requests.get() if rank == 0 else None])
    with lock, lock:  # locks twice
        pass


def serves_with_peers():
    import forked

    forked.run(serving_rank, 2)


def native_deadlock():
    """After training, as when a C++ destructor joins a thread that needs the GIL."""
    train_and_evaluate(torch.ones(20, 4), {})
    ctypes.PyDLL(None).pause()  # keeps the GIL


def endless():
    dist.init_process_group("gloo")
    train_and_evaluate(torch.ones(100_000, 4), {})


def extra_barrier():
    """Its handler cannot run inside a collective, so only SIGKILL ends it."""
    signal.signal(signal.SIGTERM, lambda *_: print("preempted"))
    dist.init_process_group("gloo")
    train_and_evaluate(torch.ones(100, 4), {} if dist.get_rank() else {20: dist.barrier})


def saves_and_exits():
    def leave(*_):
        torch.save({}, os.devnull)
        sys.exit(0)

    class Stuck(IterableDataset):
        def __iter__(self):
            yield from torch.ones(20, 4)
            deadlock()

    signal.signal(signal.SIGTERM, leave)
    train_and_evaluate(DataLoader(Stuck()), {})


globals()[sys.argv[1]]()
