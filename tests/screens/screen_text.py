"""Drives the viewer through Pilot, and reads its screen as plain text."""

import asyncio
import contextlib
import time

from harness import PATIENCE_S

from ddptop.tui.app import Viewer


class Screen:
    def __init__(self, pilot):
        self.pilot = pilot
        self.press = pilot.press

    @property
    def lines(self):
        return [strip.text for strip in self.pilot.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.lines)

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition(text := self.text):
            assert time.monotonic() < deadline, text
            await asyncio.sleep(0.02)
        return text

    async def shows(self, *phrases):
        return await self.until(lambda text: all(phrase in text for phrase in phrases))


@contextlib.asynccontextmanager
async def viewing(timeline, size=(80, 24), ascii_only=False):
    async with Viewer(timeline, ascii_only).run_test(size=size) as pilot:
        screen = Screen(pilot)
        await screen.shows("ddptop")
        yield screen
