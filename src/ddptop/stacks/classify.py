"""What a stack shows: the phase of training, the role, the activity, and what it waits for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from ..wire import codes, roles
from ..wire.frames import origin_of
from ..wire.origin import within_root
from ..wire.samples import Frame, Stack
from . import signs

# What runs in C has no frame, so the line that calls it tells.
_TAKES_FROM_A_QUEUE = re.compile(r"\.(get|acquire)\(\)|\.get\((block|timeout)=")
_TAKES_A_LOCK = re.compile(r"^with [\w.]+(, [\w.]+)*:|\.acquire\(\)")
_READS_THE_KEYBOARD = re.compile(r"(?<![\w.])input\(")
_SYNCS_THE_GPU = re.compile(r"\.(item|tolist|cpu|numpy|cuda|to)\(|synchronize\(")
_RECEIVES = re.compile(r"\.(recv\w*|accept|poll|consume|brpop|blpop)\(")
_WHILE_WAITING = {roles.INPUT: roles.THREAD, roles.CODE: roles.BACKGROUND}
_VERBS = {  # in the names of functions
    signs.SAVING: {"save", "checkpoint", "checkpointing", "ckpt"},
    signs.EVALUATING: {"eval", "evaluate", "evaluation", "validate", "validation", "generate"},
    "": {"train", "fit", "log"},
}


@dataclass(frozen=True)
class Meaning:
    """Each answer is worked out when it is first asked for."""

    frames: Sequence[Frame]
    by_source: str
    beyond_step: int | None

    @property
    def _line(self) -> str:
        return self.frames[0].source if self.frames else ""

    @cached_property
    def phase(self) -> int:
        return signs.PHASES.in_frames(self.frames) or codes.HOST

    @cached_property
    def role(self) -> str:
        """Empty where the phase says it all. THREAD is any wait for input, whoever is to make it."""
        if self.phase == codes.DATA:
            unpickles = signs.MESSAGE_WAIT.in_frames(self.frames[:1]) and "loads(" in self._line
            return signs.ROLES_IN_LOADER.in_frames(self.frames) or (roles.HANDOVER if unpickles else roles.LOADING)
        if self.phase != codes.HOST or not self.frames:
            return signs.ROLES_IN_COLLECTIVE.in_frames(self.frames) or ""
        if self.serves and self._awaits_work:
            return roles.IDLE
        role = signs.ROLES_ON_HOST.in_frames(self.frames) or self._role_in_the_loop()
        return _WHILE_WAITING.get(role, role) if self.waits_for_a_thread else role

    @property
    def _awaits_work(self) -> bool:
        return self.waits_for_a_thread or signs.bare(self.frames[0].function) == "accept"

    @property
    def has_no_work(self) -> bool:
        """For a thread that hands work to the rank: it sleeps, or waits for the network."""
        return self.is_idle or self.serves or bool(_RECEIVES.search(self._line))

    def _role_in_the_loop(self) -> str:
        if any(
            "reward" in signs.bare(frame.function).lower() for frame in self.frames[: self.beyond_step] if frame.user
        ):
            return roles.REWARD
        if any(signs.STEPS_AN_ENVIRONMENT.search(frame.source) for frame in self.frames if frame.user):
            return roles.EVALUATION if self.by_source == roles.EVALUATION else roles.ROLLOUT
        return "" if self.by_source == roles.LOSS else self.by_source

    @property
    def role_behind_a_wait(self) -> str:
        """For another thread's stack: the role that it gives the rank's wait for input. Empty if it makes none."""
        if self.phase == codes.DATA:
            return roles.LOADER
        return roles.THREAD if self.by_source == roles.THREAD and not self.waits_for_a_thread else ""

    @cached_property
    def activity(self) -> str:
        """What it is busy with, if standing still for long in that is no fault."""
        found = {signs.ACTIVITIES.in_frames(self.frames), *self._named_for()}
        if _READS_THE_KEYBOARD.search(self._line):
            found.add(signs.ASKING)
        if self.by_source == roles.EVALUATION:
            found.add(signs.EVALUATING)
        in_order = (signs.DEBUGGING, signs.SAVING, signs.COMPILING, signs.EVALUATING, signs.ASKING)
        return next((name for name in in_order if name in found), "")

    def _named_for(self) -> set[str]:
        """A function that trains too tells nothing, nor does one inside the model, or one named for two things."""
        calls = (at for at, frame in enumerate(self.frames) if frame.function.endswith("_call_impl"))
        found: set[str] = set()
        for frame in self.frames[max(calls, default=0) : self.beyond_step]:
            words = set(signs.bare(frame.function).lower().split("_"))
            named = [name for name, verbs in _VERBS.items() if words & verbs]
            if len(named) == 1 and origin_of(frame) != "torch":
                found.update(named)
        return found

    @property
    def framework(self) -> str:
        """The innermost."""
        return next(filter(None, (signs.FRAMEWORKS.in_frames([frame]) for frame in self.frames)), "")

    @cached_property
    def fetches(self) -> bool:
        return bool(signs.FETCH.in_frames(self.frames))

    @cached_property
    def waits_for_a_thread(self) -> bool:
        return bool(signs.THREAD_WAIT.in_frames(self.frames[:1]) or _TAKES_FROM_A_QUEUE.search(self._line))

    @property
    def is_idle(self) -> bool:
        return self.waits_for_a_thread or "sleep(" in self._line

    @property
    def waits_for_a_message(self) -> bool:
        return bool(signs.MESSAGE_WAIT.in_frames(self.frames))

    @property
    def waits_for_a_lock(self) -> bool:
        """The standard library's queues and events wait in a lock too, which counts only for work that was put in."""
        if signs.QUEUE_JOIN.in_frames(self.frames[:2]):
            return True
        if not _TAKES_A_LOCK.search(self._line):
            return False
        return origin_of(self.frames[0]) != "standard" or within_root(self.frames[0].file).startswith("/logging/")

    @property
    def waits_for_the_gpu(self) -> bool:
        return bool(self.frames and signs.bare(self.frames[0].function) == "synchronize") or bool(
            _SYNCS_THE_GPU.search(self._line)
        )

    @property
    def serves(self) -> bool:
        """Whether it listens for requests, and is in no handler of the user's. A notebook's cells are such handlers."""
        return bool(signs.SERVER.in_frames(takewhile(lambda frame: not frame.user, self.frames)))


def classify(frames: Sequence[Frame], by_source: str = roles.CODE, beyond_step: int | None = None) -> Meaning:
    """`frames` are innermost first. The other two are what `TrainingLoop` has read in the job's source."""
    return Meaning(frames, by_source, beyond_step)


def activity_of(stack: Stack) -> str:
    return classify(stack.frames, stack.role, stack.beyond_step).activity
