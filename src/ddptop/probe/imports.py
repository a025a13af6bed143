"""Runs a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow the start of every Python process in the job
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name = name
        self._then = then
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._searching = False
        if spec is None or not hasattr(spec.loader, "exec_module") or not hasattr(spec.loader, "__dict__"):
            return spec
        execute = spec.loader.exec_module

        def execute_then_call(module: Any) -> None:
            execute(module)
            if module.__name__ == self._name:  # a zip file's loader serves many modules
                vars(spec.loader).pop("exec_module", None)
                self._name = ""  # leaving sys.meta_path could upset an import on another thread
                self._then()

        spec.loader.exec_module = execute_then_call
        return spec


def after_import(name: str, then: Callable[[], None]) -> None:
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Finder(name, then))
