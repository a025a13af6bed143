"""Lines of styled text, laid out for a width."""

from __future__ import annotations

import textwrap

from rich.text import Text


def wrapped(text: str, width: int, lead: Text | None = None, style: str = "", most: int | None = None) -> list[Text]:
    """A paragraph that hangs from `lead`."""
    lead = lead or Text(" ")
    room = max(12, width - lead.cell_len - 1)
    rows = textwrap.wrap(text, room, break_on_hyphens=False, max_lines=most, placeholder=" …") or [""]
    return [Text.assemble(" " * lead.cell_len if number else lead, (row, style)) for number, row in enumerate(rows)]
