"""A viewer meets the collector of a job that was started with another release."""

import socket
import threading

import pytest
from harness import FIXTURES

from ddptop.collect import client, protocol
from ddptop.findings.diagnose import diagnose
from ddptop.model.model import Model
from ddptop.playback.summaries import unpack_state
from ddptop.recording.codec import pack
from ddptop.recording.reader import Recording


def link_to(version, welcome):
    """Like every collector, this one drops a viewer that does not answer in its version."""
    ours, theirs = socket.socketpair()

    def serve():
        with theirs:
            theirs.sendall(protocol.greeting(version))
            if theirs.recv(1 << 16).startswith(protocol.greeting(version)):
                theirs.sendall(protocol.frame(protocol.Update(welcome=welcome)))

    threading.Thread(target=serve, daemon=True).start()
    with ours:
        return client.Link(ours, protocol.Hello(), 60)


def test_the_state_that_release_1_0_sends_gives_its_verdict():
    recording = Recording(FIXTURES / "format-1.0" / "killed")
    _, state = recording.summary(0, recording.nodes(0)[0], 1 << 62)
    link = link_to(1, protocol.Welcome(state, pack([])))
    first = diagnose(Model(unpack_state(link.welcome.state)).snapshot()).findings[0]
    assert (first.name, first.ranks) == ("slow-input/slow-samples", [1])


def test_a_newer_collector_is_refused_by_its_version():
    with pytest.raises(protocol.WrongVersion, match="speaks protocol 99"):
        link_to(99, None)
