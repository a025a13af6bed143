"""The application: keys in, views out. The timeline lives on a thread, so that no load blocks a key."""

import gc
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.message import Message
from textual.timer import Timer
from textual.widgets import ContentSwitcher, Input

from ..feed.garbage import spare_garbage_collection
from ..feed.timeline import Timeline, View
from ..findings import top_rows
from ..findings.finding import Finding
from ..job.inside.rank_trees import peers_of
from ..job.scale import routine_s
from ..present import heading
from ..present.rank_rows import SORTS
from ..present.wrapping import wrapped
from ..wire.errors import UserError
from . import chrome
from .keys import KEYS, Help
from .lines import Clicked, Lines, Scrolled
from .panes import VIEWS, Choices, Findings, Inside, Overview, Pane, Stacks

_MESSAGE_S = 6
_DRAWING_S = 0.04
_SWITCH_S = 0.001  # a key passes through three threads, and each waits this long while the timeline's is at work
_QUESTIONS = {
    "filter": "Filter: ranks (3, 0-7), a host, or any text",
    "go": "Go to: a step (1200), or a time (03:15:20, 90s)",
    "inject": "Load the probe into the job? It may pause each rank for a second. Type y, Enter",
}


class Shown(Message):
    def __init__(self, view: View, messages: list[str]) -> None:
        super().__init__()
        self.view = view
        self.messages = messages


class Viewer(App[None]):
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = list(KEYS)
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None

    def __init__(self, timeline: Timeline, ascii_only: bool = False, done: Callable[[], bool] = lambda: False) -> None:
        super().__init__(ansi_color=True)
        self.view: View | None = None
        self._timeline = timeline
        self._ascii_only = ascii_only
        self._done = done
        self._choices = Choices()
        self._moves: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closing_down = threading.Event()
        self._drawing_until = 0.0
        self._asking = ""
        self._message = ""
        self._message_timer: Timer | None = None

    def compose(self) -> ComposeResult:
        yield Lines("status", self._ascii_only)
        yield Lines("tabs", self._ascii_only)
        with ContentSwitcher(initial="overview"):
            for name, kind in VIEWS.items():
                yield kind(name, self._ascii_only, self._choices)
            yield Help("help", self._ascii_only, self._choices)
        yield Lines("keys", self._ascii_only)
        yield Input(disabled=True)

    def on_mount(self) -> None:
        gc.freeze()  # or each full collection walks all that was imported, and holds a key up for 70 ms
        sys.setswitchinterval(_SWITCH_S)
        self._follower = threading.Thread(target=self._follow, args=[self.query_one(Overview)], daemon=True)
        self._follower.start()

    def on_unmount(self) -> None:
        self._closing_down.set()
        self._follower.join(timeout=6)
        gc.unfreeze()

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key):
            self._drawing_until = time.monotonic() + _DRAWING_S
        await super().on_event(event)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw, whole=True)

    def on_shown(self, shown: Shown) -> None:
        self.view = shown.view
        if shown.messages:
            self._message = shown.messages[-1]
            if self._message_timer is not None:
                self._message_timer.stop()
            self._message_timer = self.set_timer(_MESSAGE_S + len(self._message) / 25, self._clear_message)
        self._draw(whole=True)

    def on_clicked(self, click: Clicked) -> None:
        match click.action:
            case ("open", str(name)):
                self.action_open(name)
            case ("key", str(key)):
                self.simulate_key(key)
            case ("details",):
                self._choices.rank = None
                self.action_details()
            case ("rank", int(number)):
                self._choices.rank = number
                self._draw()
                if click.is_double:
                    self.action_details()
            case ("time", int(first_us), int(last_us)):
                self._moves.put(
                    lambda: self._timeline.go_to_moment(round(first_us + click.along * (last_us - first_us)))
                )

    def on_scrolled(self, scroll: Scrolled) -> None:
        self._pane.move(scroll.by)

    def _follow(self, overview: Overview) -> None:
        timeline, changed = self._timeline, True
        try:
            while not self._closing_down.is_set() and not self._done():
                try:
                    changed = self._make_moves() or changed or timeline.poll(0.02)
                except UserError as error:
                    timeline.messages.append(str(error))
                    changed = True
                if changed:
                    messages, timeline.messages = timeline.messages, []
                    overview.prepare(view := timeline.view())
                    spare_garbage_collection(view.diagnosis.snapshot)
                    self._drawing_until = time.monotonic() + _DRAWING_S
                    self.post_message(Shown(view, messages))
                    changed = False
        finally:
            if not self._closing_down.is_set():
                self.call_later(self.exit)

    def _make_moves(self) -> bool:
        """While the screen is being drawn, this thread rests here and leaves it the GIL."""
        try:
            move = self._moves.get(timeout=max(0, self._drawing_until - time.monotonic()))
        except queue.Empty:
            return False
        move()
        while not self._moves.empty():
            self._moves.get()()
        return True

    @property
    def _pane(self) -> Pane:
        return self.query_one(f"#{self.query_one(ContentSwitcher).current}", Pane)

    def _draw(self, whole: bool = False) -> None:
        """`whole` is for a new view or size. No key changes the first line by itself."""
        if not self.is_running or self._closing_down.is_set():
            return
        view, width, pane = self.view, self.size.width, self._pane
        counts, suffix = {"findings": len(view.diagnosis.findings) if view else 0}, chrome.chosen(self._choices, "rank")
        self.query_one("#tabs", Lines).show([chrome.tabs(list(VIEWS), pane.id, counts, suffix, width)])
        offered = chrome.LIVE_KEYS if view is None or view.mode == "live" else chrome.REPLAY_KEYS
        foot = wrapped(self._message, width, style="bold", most=4) if self._message else [chrome.keys(offered, width)]
        keys = self.query_one("#keys", Lines)
        if keys.size.height != len(foot):
            keys.styles.height = len(foot)
        keys.show(foot)
        if view is not None:
            if whole:
                mode = heading.state_label(view.diagnosis, view.mode, view.speed)
                self.query_one("#status", Lines).show([heading.status_line(view.diagnosis, mode, width)])
            pane.draw(view)
            is_held_back = view.mode == "live" and routine_s(len(view.diagnosis.snapshot.ranks)) > 1
            self._timeline.shown = [self._choices.shown_rank, *pane.shown] if is_held_back else []
            if isinstance(pane, Inside) and view.mode == "live" and (rank := pane.rank(view)):
                peers = peers_of(view.diagnosis.snapshot, rank)[: pane.beside_peers]
                self._timeline.watched = [rank, *peers]
            else:
                self._timeline.watched = []

    def _clear_message(self) -> None:
        self._message = ""
        self._draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (self._asking and action in ("turn", "ask", "open"))

    def action_open(self, name: str) -> None:
        self.query_one(ContentSwitcher).current = name
        self._clear_message()

    def action_turn(self, by: int) -> None:
        names = list(VIEWS)
        here = names.index(self._pane.id) if self._pane.id in names else -by
        self.action_open(names[(here + by) % len(names)])

    def action_help(self) -> None:
        self.action_open("overview" if self._pane.id == "help" else "help")

    def action_move(self, by: int) -> None:
        self._pane.move(by)

    def action_page(self, by: int) -> None:
        self._pane.move(by * max(1, self._pane.size.height - 2))

    def action_details(self) -> None:
        pane = self._pane
        if isinstance(pane, Stacks):
            pane.every_frame = not pane.every_frame
            pane.draw()
        elif isinstance(pane, Inside):
            pane.beside_peers = not pane.beside_peers
            pane.draw()
        elif isinstance(pane, Findings) and self.view and (chosen := self.view.diagnosis.findings[pane.chosen :]):
            about = top_rows.subject(self.view.diagnosis.snapshot, chosen[0])
            if ranks := [about[0].number] if about else chosen[0].ranks:
                self._open_inside(chosen[0], ranks[0])
        elif isinstance(pane, Overview) and self.view:
            worst = self.view.diagnosis.findings[:1] if self._choices.rank is None else []
            if not worst:
                self.action_open("inside")
            elif about := top_rows.subject(self.view.diagnosis.snapshot, worst[0]):
                self._open_inside(worst[0], about[0].number)
            else:
                self.action_open("findings")

    def _open_inside(self, finding: Finding, rank: int) -> None:
        self.query_one(Inside).open_on(finding, rank)
        self.action_open("inside")

    def action_leave(self) -> None:
        if self._asking:
            self._stop_asking()
            return
        if self._pane.id == "overview":
            self._choices.wanted, self._choices.rank = "", None
        self.action_open("overview")

    def action_sort(self, by: int) -> None:
        if isinstance(pane := self._pane, Inside):
            pane.turn_rank(by)
        else:
            names = list(SORTS)
            self._choices.sort = names[(names.index(self._choices.sort) + by) % len(names)]
        self._draw()

    def action_zoom(self) -> None:
        is_zoomed = self._choices.is_zoomed
        self._choices.is_zoomed = not (bool(self.view and self.view.is_live) if is_zoomed is None else is_zoomed)
        self._draw()

    def action_invert(self) -> None:
        self._choices.inverted = not self._choices.inverted
        self._draw()

    def action_ask(self, purpose: str) -> None:
        self._asking, field = purpose, self.query_one(Input)
        field.value = self._choices.wanted if purpose == "filter" else ""
        field.placeholder = _QUESTIONS[purpose]
        field.display, field.disabled, self.query_one("#keys").display = True, False, False
        self.screen.set_focus(field)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self._asking == "filter":
            self._choices.wanted = event.value.strip()
        elif self._asking == "inject":
            if event.value.strip().lower() in ("y", "yes"):
                self._moves.put(self._timeline.inject)
        elif event.value.strip():
            self._moves.put(lambda: self._timeline.go_to(event.value))
        self._stop_asking()

    def _stop_asking(self) -> None:
        self._asking, field = "", self.query_one(Input)
        self.screen.set_focus(None)
        field.display, field.disabled, self.query_one("#keys").display = False, True, True
        self._draw()

    def action_stacks(self) -> None:
        self._moves.put(self._timeline.take_stacks)
        self.action_open("stacks")

    def action_profile(self) -> None:
        self._moves.put(self._timeline.profile)
        self.action_open("kernels")

    def action_pause(self) -> None:
        self._moves.put(self._timeline.toggle_pause)

    def action_step(self, forward: bool) -> None:
        self._moves.put(lambda: self._timeline.step(forward))

    def action_skip(self, seconds: int) -> None:
        self._moves.put(lambda: self._timeline.skip(seconds))

    def action_incident(self, forward: bool) -> None:
        self._moves.put(lambda: self._timeline.go_to_incident(forward))

    def action_speed(self, faster: bool) -> None:
        self._moves.put(lambda: self._timeline.change_speed(faster))

    def action_live(self) -> None:
        self._moves.put(self._timeline.go_live)
