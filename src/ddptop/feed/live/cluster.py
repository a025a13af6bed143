"""A running job's model, merged from the collectors of many nodes on one thread."""

import os
import selectors
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...findings.diagnose import Diagnosis
from ...job.digest import Digest
from ...job.scale import is_bulk
from ...job.snapshot import STALE_US
from ...node.output import append_output
from ...node.protocol import Hello, Request, Update, Welcome
from ...recording.codec import Damaged
from ...wire.debug import dropped
from ...wire.errors import UserError
from ...wire.text import printable
from ..archive import Archive
from ..merge import FOCUS_EVERY_S, Merge, allow_many_nodes, partial_notice, unpack_digest, wanted_focus
from ..merged import Merged
from ..opening import open_recording
from ..recorder.backlog import KEPT_S
from ..watched import Watched
from .hosts import Host, Opener
from .pasts import Past, merge_pasts

_PAST_NODE_S = 2000  # seconds of the past to ask for, over all nodes: a few seconds' work
_DETAILED_HOSTS = 16  # beyond these, the workers of a rank that does not starve are listed every few seconds
_GATHER_S = 10
_TEND_S = 0.25
_REST_PER_HOST_S, _REST_S = 0.003, 0.3
_SAME_TIME_US = 10_000_000


class Cluster(Watched):
    def __init__(self, openers: Mapping[str, Opener], detailed: bool = False) -> None:
        """Each opener connects to one host, and is called again whenever that connection has ended."""
        super().__init__()
        allow_many_nodes(len(openers))
        self._selector = selectors.DefaultSelector()
        detailed = detailed and len(openers) <= _DETAILED_HOSTS
        hello = Hello(detailed, past_s=max(1, min(KEPT_S, _PAST_NODE_S // len(openers))))
        self._hosts = [Host(name, opener, hello, self._selector) for name, opener in openers.items()]
        self._turns: deque[Host] = deque()  # those that are yet to be read in this round
        self._behind = False  # the round before left frames unread
        self._merge: Merge | None = None
        self._pasts: dict[str, Past] | None = {}  # while the nodes' pasts are being gathered for a new merge
        self._gather_until = float("inf")
        self._attempts: dict[str, int] = {}  # as each node numbers the one that is merged
        self._host_of: dict[str, Host] = {}
        self._recording = b""
        self._awaited: list[Host] = []  # once for each answer that is yet to come
        self._results: list[Update] = []
        self._tended = self._focused = self._resting_until = 0.0

    @property
    def connected(self) -> bool:
        return any(host.connected for host in self._hosts)

    @property
    def notices(self) -> list[str]:
        nodes = self.model.state.nodes
        done = {self._host_of[name] for name, node in nodes.items() if node.end and name in self._host_of}
        failing = [host for host in self._hosts if host.problem and host not in done]
        notices = [f"{line}. Trying again." for line in _problems(failing)]
        if self._behind and (late_s := time.monotonic() - self._heard) > STALE_US / 1e6:
            notices.append(f"This viewer is {late_s:.0f} s behind the job, as the samples come faster than it reads.")
        return notices + partial_notice(bool(self._merge and self._merge.partial))

    def connect(self, timeout_s: float = 30) -> None:
        """Waits for every host to answer or to fail, and needs one to answer."""
        deadline = time.monotonic() + timeout_s
        while self._merge is None:
            self.poll(0.1)
            if (
                not self._pasts
                and self._merge is None
                and (all(h.problem for h in self._hosts) or time.monotonic() > deadline)
            ):
                reasons = "".join(f"\n  {line}" for line in _problems(self._hosts))
                self.close()
                raise UserError(f"no host shows the job. Check JOB, --hosts and --via.{reasons}")

    def poll(self, timeout_s: float) -> bool:
        state = self.model.state
        beat_us, deadline = state.beat_us, time.monotonic() + timeout_s
        self._tend()
        while True:
            self._read_batch(min(deadline, time.monotonic() + _TEND_S))
            self._finish_gathering()
            # Showing each node's digest would cost a snapshot of all ranks for each.
            if self.model.state is not state or state.beat_us != beat_us or self.answers:
                return True
            if time.monotonic() >= deadline:
                return False

    def diagnosis(self) -> Diagnosis:
        """Also has the culprits sampled, as their own collectors may not know them for culprits."""
        diagnosis = super().diagnosis()
        if time.monotonic() - self._focused > FOCUS_EVERY_S / 2:
            self._focused = time.monotonic()
            self.send(Request("focus", targets=wanted_focus(diagnosis)))
        return diagnosis

    def send(self, request: Request) -> None:
        if request.op in ("focus", "show"):
            for node, ranks in self._by_node(request.ranks or [target[0] for target in request.targets]).items():
                targets = [target for target in request.targets if target[0] in ranks]
                self._host_of[node].send(Request(request.op, targets=targets, node=node))
            return
        everyone: dict[str, list[int]] = {node: [] for host in self._hosts for node in host.nodes}
        routes = self._by_node(request.ranks) if request.ranks else everyone
        missing = sorted(set(request.ranks).difference(*routes.values()))
        if missing or not routes:
            who = f"Rank {missing[0]} is not" if missing else "No rank is"
            self.answers.append(Update(answer=f"{who} on a host that answers.", failed=True, final=True))
            return
        for node, ranks in routes.items():
            self._host_of.get(node, self._hosts[0]).send(replace(request, ranks=ranks, node=node))
            if request.op in ("profile", "inject") and node in self._host_of:
                self._awaited.append(self._host_of[node])

    def archive(self) -> Archive | None:
        """Only if this very job's recording, with all its nodes, lies at the same path here."""
        state = self.model.state
        try:
            archive = open_recording(Path(os.fsdecode(self._recording))) if self._recording else None
        except UserError:
            dropped()
            return None
        if len(state.nodes) != (len(archive.nodes) if isinstance(archive, Merged) else 1):
            return None
        bounds = archive and archive.bounds()
        return archive if bounds and abs(bounds[1] - state.at_us) < _SAME_TIME_US else None

    def close(self) -> None:
        for host in self._hosts:
            host.close()

    def _read_batch(self, deadline: float) -> None:
        """Many hosts' digests are left to gather, as each costs far less among others than after a sleep."""
        time.sleep(max(0, min(self._resting_until, deadline) - time.monotonic()))
        if time.monotonic() < self._resting_until:
            return
        beat_us = self.model.state.beat_us
        self._turns = self._turns or self._ready(max(0, deadline - time.monotonic()))
        while self._turns:
            self._read(self._turns.popleft())
            # Until the next digest, a snapshot can use the beat's work.
            if self.model.state.beat_us != beat_us or time.monotonic() > deadline:
                return
        if self._pasts is None and not any(host.unread for host in self._hosts):
            self._resting_until = time.monotonic() + min(_REST_S, len(self._hosts) * _REST_PER_HOST_S)

    def _ready(self, timeout_s: float) -> deque[Host]:
        """The hosts with anything to read, those that are furthest back first."""
        unread = [host for host in self._hosts if host.unread]
        self._behind = bool(unread)
        ready = {*unread, *(key.data for key, _ in self._selector.select(0 if unread else timeout_s))}
        nodes = self.model.state.nodes
        return deque(sorted(ready, key=lambda host: min((nodes[n].at_us for n in host.nodes if n in nodes), default=0)))

    def _tend(self) -> None:
        now = time.monotonic()
        if now - self._tended >= _TEND_S:
            if now - self._tended > _GATHER_S:  # after a long pause here, no host is to look silent
                for host in self._ready(0):
                    self._read(host)
            self._tended = now
            may_connect = not self.ended or not all(
                host.connected or host in self._host_of.values() for host in self._hosts
            )
            for host in self._hosts:
                host.tend(may_connect)
            for host in [host for host in self._awaited if not host.connected]:
                self._answer(host, Update(answer=f"{host.name} was lost before it answered.", failed=True, final=True))
        if self._merge is not None and now - self._focused > FOCUS_EVERY_S and not self.ended:
            self.diagnosis()

    def _read(self, host: Host) -> None:
        if (update := host.receive()) is None:
            return
        try:
            if update.welcome is not None:
                self._welcome(host, update.welcome)
            if update.digest:
                self._take(unpack_digest(update.digest), update.digest)
            self._show_output(update.node, update.output)
            if update.answer is not None:
                self._answer(host, update)
        except Damaged as error:
            host.close(str(error))

    def _welcome(self, host: Host, welcome: Welcome) -> None:
        node, past = welcome.node, Past(welcome)
        if node not in self._host_of:
            self._show_output(node, welcome.output)
        self._host_of[node], self._recording = host, self._recording or welcome.recording
        if self._pasts is None and self._attempts.get(node) == past.attempt:
            if self._merge is not None and past.state.at_us > self._merge.taken_us.get(node, 0):
                self._merge.restore(node, past.state, is_bulk(past.state))
            for packed in past.packed:  # what it saw while it was lost
                self._take(unpack_digest(packed), packed)
            return
        if self._pasts is None:
            self._gather()
        assert self._pasts is not None
        self._pasts[node] = past
        self._gather_until = min(self._gather_until, time.monotonic() + _GATHER_S)

    def _take(self, digest: Digest, packed: bytes) -> None:
        merge = self._merge
        if self._pasts is not None:
            if digest.node in self._pasts:
                self._pasts[digest.node].add(packed, digest.attempt)
        elif digest.attempt != self._attempts.get(digest.node):
            # Nodes count restarts each for itself. Whatever each is running now is one attempt.
            self._gather()
        elif merge is not None and digest.at_us > merge.taken_us.get(digest.node, 0):
            if merge.begins_round(at_us := merge.aligned_us(digest)):
                merge.begin_round(at_us)
            gained_s = max(0, at_us - self.model.state.at_us) / 1e6
            merge.join(digest)
            # A digest that has waited to be read is as old as it would be had it been the last to come.
            self._heard = min(time.monotonic(), self._heard + gained_s) if self._behind else time.monotonic()

    def _gather(self) -> None:
        self._pasts, self._gather_until = {}, time.monotonic() + _GATHER_S
        for host in self._hosts:
            host.send(Request("recap"))

    def _finish_gathering(self) -> None:
        pasts = self._pasts
        if not pasts:
            return
        awaited = (not host.nodes or not host.nodes <= pasts.keys() for host in self._hosts if not host.problem)
        if time.monotonic() < self._gather_until and any(awaited):
            return
        self._attempts = {node: past.attempt for node, past in pasts.items()}
        self._pasts, self._gather_until = None, float("inf")
        try:
            self._merge = merge_pasts(pasts)
        except Damaged as error:
            raise UserError(
                f"a collector sent samples that cannot be read ({error}). Use one ddptop version."
            ) from error
        self.model, self._heard = self._merge.model, time.monotonic()

    def _show_output(self, node: str, lines: list[str]) -> None:
        """Unfinished lines are left out, as those of two nodes would overwrite each other."""
        if len(lines) > 1:
            append_output(self.output, [*(f"[{printable(node)}] {line}" for line in lines[:-1]), ""])

    def _answer(self, host: Host, update: Update) -> None:
        """The nodes' answers to one request make one answer."""
        if not update.final or host not in self._awaited:
            if update.answer not in (update.answer for update in self.answers):
                self.answers.append(update)
            return
        self._awaited.remove(host)
        self._results.append(update)
        if not self._awaited:
            text = "\n".join(sorted({update.answer or "" for update in self._results}))
            self.answers.append(Update(answer=text, failed=any(update.failed for update in self._results), final=True))
            self._results = []

    def _by_node(self, numbers: list[int]) -> dict[str, list[int]]:
        ranks, found = self.model.state.ranks, defaultdict(list)
        for number in numbers:
            node = ranks[number].node if number in ranks else ""
            if node in self._host_of and self._host_of[node].connected:
                found[node].append(number)
        return found


def _problems(hosts: list[Host]) -> list[str]:
    by_problem = defaultdict(list)
    for host in hosts:
        by_problem[host.problem or "it does not answer"].append(host.name)
    return [
        f"Cannot read {', '.join(names[:4])}{f' and {len(names) - 4} more' if names[4:] else ''}: {problem.rstrip('.')}"
        for problem, names in list(by_problem.items())[:4]
    ]
