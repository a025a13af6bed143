"""The collector's Unix socket. It never waits for a viewer: one that stops reading is dropped."""

import contextlib
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable

from ..recording.codec import Damaged, unpack
from ..wire import runtime
from ..wire.debug import dropped, ignoring
from . import protocol
from .protocol import Hello, Request, Update, Welcome

_MAX_UNSENT_BYTES = 8 << 20
_CREDENTIALS = struct.Struct("iII")


class Viewer:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.hello: Hello | None = None
        self.inbox = protocol.Inbox(protocol.MAX_REQUEST_BYTES)
        self.unsent = bytearray(protocol.greeting())


class Server:
    def __init__(
        self, folder: str, welcome: Callable[[Hello], Welcome], handle: Callable[[Viewer, Request], None]
    ) -> None:
        self.viewers: list[Viewer] = []
        self._welcome = welcome
        self._handle = handle
        self._listener = socket.socket(socket.AF_UNIX)
        with runtime.socket_address(folder) as address:
            with ignoring(FileNotFoundError):
                os.unlink(address)
            self._listener.bind(address)
        self._listener.listen(64)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def serve(self, timeout_s: float) -> None:
        for key, events in self._selector.select(max(0, timeout_s)):
            if key.data is None:
                self._accept()
            elif key.data in self.viewers:
                if events & selectors.EVENT_READ:
                    self._receive(key.data)
                self._flush(key.data)

    def drain(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while any(viewer.unsent for viewer in self.viewers) and time.monotonic() < deadline:
            self.serve(0.05)

    def broadcast(self, update: Update, of_digests: bool) -> None:
        """To the viewers that join several nodes, or else to the others."""
        viewers = [viewer for viewer in self.viewers if viewer.hello and bool(viewer.hello.past_s) == of_digests]
        frame = protocol.frame(update) if viewers else b""
        for viewer in viewers:
            viewer.unsent += frame
            self._flush(viewer)

    def send(self, viewer: Viewer, update: Update) -> None:
        viewer.unsent += protocol.frame(update)
        self._flush(viewer)

    def _accept(self) -> None:
        with ignoring(OSError):
            connection, _ = self._listener.accept()
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] not in (os.getuid(), 0):
                connection.close()
                return
            connection.setblocking(False)
            viewer = Viewer(connection)
            self.viewers.append(viewer)
            self._selector.register(connection, selectors.EVENT_READ, viewer)
            self._flush(viewer)

    def _receive(self, viewer: Viewer) -> None:
        try:
            data = viewer.connection.recv(65536)
            if not data:
                self._drop(viewer)
            for frame in viewer.inbox.feed(data):
                if viewer.hello is None:
                    viewer.hello = unpack(frame, Hello)
                elif (request := unpack(frame, Request)).op != "recap":
                    self._handle(viewer, request)
                    continue
                viewer.unsent += protocol.frame(Update(welcome=self._welcome(viewer.hello)))
        except (OSError, Damaged):
            dropped()
            self._drop(viewer)

    def _flush(self, viewer: Viewer) -> None:
        if viewer not in self.viewers:
            return
        try:
            with contextlib.suppress(BlockingIOError):
                if viewer.unsent:
                    del viewer.unsent[: viewer.connection.send(viewer.unsent)]
        except OSError:
            dropped()
            self._drop(viewer)
            return
        if len(viewer.unsent) > _MAX_UNSENT_BYTES:
            self._drop(viewer)
        else:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if viewer.unsent else 0)
            self._selector.modify(viewer.connection, events, viewer)

    def _drop(self, viewer: Viewer) -> None:
        if viewer in self.viewers:
            self.viewers.remove(viewer)
            self._selector.unregister(viewer.connection)
            viewer.connection.close()
