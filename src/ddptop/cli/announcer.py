"""Tells of each new finding, once."""

from collections.abc import Callable

from ..findings.diagnose import Diagnosis
from ..findings.finding import Finding
from ..job.snapshot import Snapshot
from ..present.summary import one_line

_STEADY_US = 1_500_000  # a share of time must hold this long
_FOR_A_LINE_US = 5_000_000  # and stack sampling gets this long to find its line
_URGENT_NOTICES = {"cupti", "disk", "ring"}


class Announcer:
    def __init__(self, say: Callable[[str], None], notify: Callable[[Diagnosis, Finding], None] | None) -> None:
        self._say, self._notify = say, notify
        self._since_us: dict[object, int] = {}
        self._told: set[object] = set()
        self._hung = False

    def hear(self, diagnosis: Diagnosis, another_leads: bool = False) -> None:
        """A node that does not lead tells only of its own culprits. Of any other it could only guess."""
        snapshot, say = diagnosis.snapshot, self._say
        if snapshot.ended:
            return  # the closing report follows
        for node in snapshot.nodes.values():
            for topic in _URGENT_NOTICES & node.notices.keys() - self._told:
                self._told.add(topic)
                say(node.notices[topic])
        if self._hung and snapshot.hang_snapshot is None:
            say(f"the job is making progress again, at step {snapshot.steps:,}")
            self._hung, self._told = False, {key for key in self._told if not str(key).startswith("hang")}
        current = {
            _key(finding, snapshot): finding
            for finding in diagnosis.findings
            if finding.reaches("warning") and (finding.ranks or not another_leads)
        }
        self._since_us = {key: self._since_us.get(key, snapshot.at_us) for key in current}
        for key, finding in current.items():
            patience_us = _FOR_A_LINE_US if finding.suspects and not finding.where else _STEADY_US
            # Until all ranks are down, one that fell later may yet prove to have failed first.
            urgent = finding.code == "hang" or (finding.cost is None and finding.code != "crash")
            urgent |= finding.code == "crash" and not any(rank.now for rank in snapshot.ranks.values())
            if key not in self._told and (urgent or snapshot.at_us - self._since_us[key] >= patience_us):
                self._told.add(key)
                self._hung |= finding.code == "hang"
                say(one_line(finding))
                if self._notify is not None:
                    self._notify(diagnosis, finding)

    def conclude(self, diagnosis: Diagnosis) -> None:
        """The closing report has these, but whoever is notified does not see it."""
        if self._notify is None:
            return
        for finding in diagnosis.findings:
            if finding.reaches("warning") and _key(finding, diagnosis.snapshot) not in self._told:
                self._notify(diagnosis, finding)


def _key(finding: Finding, snapshot: Snapshot) -> str:
    """A launcher that takes over the lead tells again, for the whole job, what it has told of its own node."""
    view = f"{snapshot.attempt} {0 in snapshot.ranks}"
    if finding.code == "crash":
        return f"crash {view}"
    return f"{finding.name} {view} {finding.ranks if len(finding.ranks) == 1 else ''}"
