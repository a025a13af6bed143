"""A widget that shows prepared lines. On the Line API, only the lines in view cost anything to draw."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget

from ..present import glyphs


class Lines(Widget):
    def __init__(self, name: str, ascii_only: bool) -> None:
        super().__init__(id=name)
        self.top = 0
        self.ascii_only = ascii_only
        self._lines: Sequence[Text] = ()

    def show(self, lines: Sequence[Text]) -> None:
        self._lines = lines
        self.top = max(0, min(self.top, len(lines) - self.size.height))
        self.refresh()

    def render_line(self, y: int) -> Strip:
        width, index = self.size.width, self.top + y
        text = self._lines[index].copy() if index < len(self._lines) else Text()
        if self.size.height > 1 and y == self.size.height - 1 and index + 1 < len(self._lines):
            text = Text(f" ▾ {len(self._lines) - index} more lines", "dim")
        text = glyphs.fit(text, width)
        if self.ascii_only:
            text = glyphs.in_ascii(text)
        text.stylize_before(text.style)
        return (
            Strip(text.render(self.app.console)).apply_style(self.rich_style).adjust_cell_length(width, self.rich_style)
        )
