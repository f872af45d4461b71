"""The command line's words: flags' values in, and plain errors, warnings and exit statuses out."""

import ast
import contextlib
import enum
import importlib
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
import humanfriendly

from materialize.errors import (
    MaterializeError,
    MaterializeWarning,
    SourceError,
    UsageError,
)

_LONGEST_SECONDS = 100 * 365 * 86400

_PLUMBING = (f"{Path(__file__).parents[1]}/", f"{Path(importlib.__file__).parent}/", "<frozen ")


def literal(text: str) -> Any:
    """A Python literal if it is one, else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise UsageError(f"--kwarg takes NAME=VALUE, such as size=224, got {text!r}.")
    return name, literal(value)


def codec_pairs(texts: Iterable[str]) -> dict[str, str]:
    codecs: dict[str, str] = {}
    for text in texts:
        field, equals, codec = text.rpartition("=")
        if re.search("=.*,", field):
            raise UsageError(f"Repeat --codec for each field, in place of a list: got {text!r}.")
        if not equals or not field:
            raise UsageError(f"--codec takes FIELD=CODEC, such as image=jpeg:90, got {text!r}.")
        if codecs.setdefault(field, codec) != codec:
            raise UsageError(f"--codec gives field {field!r} two codecs. Keep one.")
    return codecs


def sample_count(value: Any) -> int | None:
    """None stands for all of a finite source."""
    if value == "all":
        return None
    if type(value) in (int, str):
        with contextlib.suppress(ValueError):
            return int(value)
    raise UsageError(f"n must be a whole number such as 10000, or 'all', got {value!r}.")


def duration(flag: str, text: str) -> float:
    """In seconds, which a bare number is too."""
    with contextlib.suppress(humanfriendly.InvalidTimespan, ValueError):
        seconds = float(humanfriendly.parse_timespan(text))
        if 0 <= seconds <= _LONGEST_SECONDS:
            return seconds
    raise UsageError(f"{flag} takes a time such as 90s, 50min, 12h, 30d or 8w, got {text!r}.")


def age(flag: str, text: str) -> float:
    """A duration that decides what is deleted, so 30 (days?) and 6m (months?) will not do."""
    if re.fullmatch(r"\s*[\d.]+\s*m?\s*", text, re.IGNORECASE):
        raise UsageError(f"{flag} needs a clear unit, as in 45min, 12h, 30d or 26w, got {text!r}.")
    return duration(flag, text)


class Exit(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    COLD = 3
    STOPPED = 4
    INTERRUPTED = 130


def note(text: str) -> None:
    click.echo(text, err=True)


def in_flags(error: Exception | str) -> str:
    """The message, with the ways on spelled as they are on the command line."""
    text = str(error)
    for choice in ("rebuild", "reuse"):
        text = text.replace(f"on_stale='{choice}'", f"--on-stale {choice}")
    for option in ("retry_skipped", "overwrite"):
        text = text.replace(f"{option}=True", f"--{option.replace('_', '-')}")
    return text


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        with _plain_warnings():
            yield
    except KeyboardInterrupt:
        note("Interrupted. Run the same command again to go on.")
        sys.exit(Exit.INTERRUPTED)
    except BrokenPipeError:
        raise  # click leaves quietly, as `materialize ls | head` needs.
    except (MaterializeError, OSError) as error:
        sys.exit(report(error))


def report(error: MaterializeError | OSError) -> Exit:
    if isinstance(error, SourceError) and error.__cause__:
        _show_traceback(error.__cause__)
    note(f"Error: {in_flags(error)}")
    return Exit.USAGE if isinstance(error, UsageError) else Exit.FAILED


def _show_traceback(error: BaseException) -> None:
    """Starts at the user's own first frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PLUMBING):
        frames = frames.tb_next
    note("".join(traceback.format_exception(type(error), error, frames)).rstrip())


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    shown = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        line = " ".join(in_flags(message).split())
        if line not in shown:
            shown.add(line)
            note(f"Warning: {line}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", MaterializeWarning)
        warnings.showwarning = show
        yield
