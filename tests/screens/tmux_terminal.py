"""A real terminal, with a shell in it."""

import os

from harness import needs, until


class Terminal:
    def __init__(self, sandbox, line):
        needs("tmux")
        self._sandbox = sandbox
        self.tmux("new-session", "-d", "-x", 80, "-y", 24, "bash --norc --noprofile")
        self.type(line, "Enter")

    def tmux(self, *words):
        server = ["tmux", "-u", "-f", os.devnull, "-S", "tmux.sock"]
        return self._sandbox.call([*server, *words], env={"LC_ALL": "C.UTF-8"}).stdout

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    @property
    def text(self):
        return self.tmux("capture-pane", "-p", "-J")

    def shows(self, *phrases):
        return until(lambda: all(each in self.text for each in phrases), phrases)
