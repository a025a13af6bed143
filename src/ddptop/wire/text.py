"""Text from a job, made safe to store and to show."""

from __future__ import annotations

import re

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|auth|(?:api|access|private|wandb)[-_.]?key)"
_SECRET_FLAG = re.compile(rf"--?(?:[\w.-]*[-_.])?(?:{_SECRET_NAME}|key)", re.IGNORECASE)
_SECRET_VALUES = (
    re.compile(rf"({_SECRET_NAME}['\"]?\s*[=:]\s*['\"]?)[^\s'\"&,)]+", re.IGNORECASE),
    re.compile(rf"((?<!\S){_SECRET_FLAG.pattern}[ =]+['\"]?)[^\s'\"]+", re.IGNORECASE),
    re.compile(r"(://[^/\s:@]*:|://(?=[^/\s:@]{16,}@))[^/\s@]+(?=@)"),
    re.compile(r"(\bBearer )\S+"),
    re.compile(r"()\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA)[\w-]{16,}"),
)


def printable(text: str) -> str:
    """One line with no control character, and no lone surrogate from bytes that were not UTF-8."""
    return _UNPRINTABLE.sub("?", text)


def output_line(raw: bytes) -> str:
    """A line of a job's output as a terminal would leave it, without its colours."""
    text = _ESCAPES.sub("", raw.decode(errors="replace")).rstrip("\r")
    return printable(text.rpartition("\r")[2].expandtabs())


def mask(text: str) -> str:
    for pattern in _SECRET_VALUES:
        text = pattern.sub(r"\1***", text)
    return text


def mask_command(command: list[str]) -> list[str]:
    return [
        "***" if _SECRET_FLAG.fullmatch(before) and not word.startswith("--") else printable(mask(word))
        for before, word in zip(["", *command], command, strict=False)
    ]
