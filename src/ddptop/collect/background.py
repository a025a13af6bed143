"""Readings that can hang, in a driver or on a dead mount, are taken where they cannot stop the collector."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's threads, this one is not joined at exit."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:  # noqa: BLE001 - raised again by the future
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


class Repeated(Generic[T]):
    """Calls `read` again whenever its last result has been taken."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._begin()

    def _begin(self) -> None:
        self._future = in_thread(self._read)
        self._began = time.monotonic()

    @property
    def waiting_s(self) -> float:
        return time.monotonic() - self._began

    def take(self) -> T | None:
        if not self._future.done():
            return None
        done = self._future
        self._begin()
        return done.result()
