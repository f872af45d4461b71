"""Guesses which files lie behind a memo that was filled before the build began.

A loader under `functools.cache` opens its file once in a process. If that was before the build,
no watcher sees it. So in that case, the files that the source's own text names count as read.
"""

import os
import re
from collections.abc import Mapping

from materialize.keys.code import short_hash
from materialize.keys.project import Reach

_MOST_FOLDERS = 16
_MOST_SUFFIXES = 4
_EMPTY = ("None", short_hash("dict"), short_hash("list"))


def files_behind_memos(
    reach: Reach, now: Mapping[str, str], before_any_run: Mapping[str, str], root: str
) -> list[str]:
    """The two mappings are the source's ingredients."""
    was_filled_by_a_run = any(
        digest in _EMPTY and digest != now.get(name) for name, digest in before_any_run.items()
    )
    if not reach.has_filled_cache and not was_filled_by_a_run:
        return []
    return _files_named(sorted(reach.words | reach.texts), root)


def _files_named(texts: list[str], root: str) -> list[str]:
    names = [text for text in texts if "." in text or "/" in text]
    # As in f"{name}.yaml".
    suffixes = [text for text in texts if re.fullmatch(r"\.\w+", text)][:_MOST_SUFFIXES]
    names += [stem + suffix for stem in texts for suffix in suffixes]
    folders = [text for text in texts if os.path.isdir(text)][:_MOST_FOLDERS]
    paths = (os.path.join(folder, name) for folder in ("", root, *folders) for name in names)
    return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]
