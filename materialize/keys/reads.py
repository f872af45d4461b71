"""Watches which data files a source opens through Python, for the record in keys.read_record."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from materialize.keys.files import file_digests, regular_file
from materialize.keys.libraries.caches import INPUTS, SAMPLES, entry_for
from materialize.keys.memory import stamp_of
from materialize.keys.scope import ReadScope
from materialize.storage.folder import is_ours
from materialize.storage.manifest import MANIFEST
from materialize.storage.records import OWN_OUTPUT, UNSTEADY
from materialize.storage.snapshots import CACHE_USE

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_REMEMBERED_USES = 64
_EVENTS = frozenset({"open", "os.rename", "sqlite3.connect", CACHE_USE})


@dataclass
class _Sighting:
    """A file as it was when the source first opened it."""

    name: str
    stamp: str
    # Whether a later change would be the source's own doing: it opened the file for update, or
    # the file appeared during the build, as one does that native code or a subprocess writes.
    may_be_output: bool


class Watcher:
    """Notes the files that are opened in `watching()`, or by threads that start later."""

    def __init__(self, scope: ReadScope) -> None:
        self._scope = scope
        self._lock = threading.RLock()
        # All by absolute path.
        self._seen: dict[str, _Sighting] = {}
        self._outputs: set[str] = set()
        self._pending: set[str] = set()
        self._reported: set[str] = set()
        # The uses of other caches that have been noted, and the entries not yet taken.
        self._cache_uses: set[tuple[str, Any]] = set()
        self._of_caches: dict[str, str] = {}
        self._bystanders = {thread for thread in threading.enumerate() if thread not in _helpers}
        _watchers.append(weakref.ref(self, _watchers.remove))
        _install_hook()
        for path in scope.presumed:
            self._note_read(path, for_update=False)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        outer = _this_thread.watcher
        _this_thread.watcher = self
        try:
            yield
        finally:
            _this_thread.watcher = outer

    def take(self) -> dict[str, str]:
        """What was learned since the last call, for `add_reads`."""
        with self._lock:
            paths, self._pending = sorted(self._pending), set()
            news, self._of_caches = self._of_caches, {}
        if not paths:
            return news
        # Hashing opens files too.
        outer, _this_thread.watcher = _this_thread.watcher, None
        try:
            inputs = [path for path in paths if path not in self._outputs]
            digests = dict(zip(inputs, file_digests(inputs), strict=True))
        finally:
            _this_thread.watcher = outer
        for path in paths:
            if entry := self._entry(path, digests.get(path)):
                news[self._seen[path].name] = entry
                self._reported.add(path)
        return news

    def _entry(self, path: str, digest: str | None) -> str | None:
        sighting, status = self._seen[path], regular_file(path)
        changed = status is not None and stamp_of(status) != sighting.stamp
        if changed and sighting.may_be_output:
            self._outputs.add(path)
        if path in self._outputs:
            return OWN_OUTPUT if path in self._reported else None
        # With a hash from before the change, `add_reads` can tell an edit from a mere touch.
        return UNSTEADY if changed and path not in self._reported else digest

    def _note_read(self, opened: str, for_update: bool) -> None:
        path = _absolute(opened)
        if path in self._outputs or not self._scope.counts(os.path.normpath(path)):
            return
        if is_ours(os.path.basename(path)) and _is_opening_a_cache():
            return
        status = regular_file(path)
        if status is None:
            return
        with self._lock:
            sighting = self._seen.get(path)
            if sighting is None:
                is_new = status.st_ctime_ns > self._scope.started_ns
                sighting = _Sighting(self._scope.name_of(opened), stamp_of(status), is_new)
                self._seen[path] = sighting
                self._pending.add(path)
            elif sighting.stamp != stamp_of(status):
                self._pending.add(path)
            sighting.may_be_output |= for_update

    def _note_caches(self, use: str, parts: Any) -> None:
        """Each of `parts` has a store and a manifest."""
        if (use, parts) in self._cache_uses:
            return
        self._cache_uses = {(use, parts), *itertools.islice(self._cache_uses, _REMEMBERED_USES)}
        suffix = INPUTS if use == "inputs" else SAMPLES
        for part in parts:
            place = part.store.url
            is_in_key = use != "load" and place in self._scope.held_caches
            is_output = f"{place}/{MANIFEST}" in self._outputs
            may_change = part.named_by and not is_in_key and not is_output
            if may_change and self._scope.counts_cache(place):
                name = self._scope.name_of(f"{place}/{part.named_by}{suffix}")
                entry = entry_for(suffix, part.store, part.manifest)
                with self._lock:
                    is_steady = self._of_caches.setdefault(name, entry) == entry
                    self._of_caches[name] = entry if is_steady else UNSTEADY

    def _note_write(self, opened: str) -> None:
        path = _absolute(opened)
        with self._lock:
            if path not in self._outputs and path in self._seen:
                self._pending.add(path)
            self._outputs.add(path)


def _absolute(path: str) -> str:
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path.removeprefix("./"))


class _ThreadState(threading.local):
    watcher: Watcher | None = None


_this_thread = _ThreadState()
_watchers: "list[weakref.ref[Watcher]]" = []
# Threads that have read for a source. Those of a pool go on to serve the next build.
_helpers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


@functools.cache
def _install_hook() -> None:
    """Python cannot remove a hook, so there is one for the life of the process."""
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    # `_watchers` goes first: as the interpreter exits, this module's globals become None.
    if not _watchers or event not in _EVENTS:
        return
    for watcher in _watchers_of_this_thread():
        # An error here would come out of the source's own call to `open`.
        with contextlib.suppress(OSError, TypeError, ValueError):
            if event == CACHE_USE:
                watcher._note_caches(*args)
            elif event == "os.rename":
                watcher._note_write(os.fsdecode(args[1]))
            elif event == "sqlite3.connect":
                watcher._note_read(os.fsdecode(args[0]), for_update=True)
            elif args[2] & _WRITING:
                watcher._note_write(os.fsdecode(args[0]))
            else:
                watcher._note_read(os.fsdecode(args[0]), for_update=bool(args[2] & os.O_RDWR))


def _watchers_of_this_thread() -> list[Watcher]:
    """Python does not say who started a thread, so a new one counts for every running build."""
    if _this_thread.watcher:
        return [_this_thread.watcher]
    thread = threading.current_thread()
    running = (reference() for reference in tuple(_watchers))
    watchers = [watcher for watcher in running if watcher and thread not in watcher._bystanders]
    if not watchers or _is_our_own_thread():
        return []
    _helpers.add(thread)
    return watchers


def _is_opening_a_cache() -> bool:
    """Whether `load`, `build` or a `Cache` opens this file, and not the source's own code."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("materialize.cache.", "materialize.api")):
            return True
        if module.partition(".")[0] not in {"materialize", *sys.stdlib_module_names}:
            return False
    return False


def _is_our_own_thread() -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    return any(name.startswith("materialize.") and name != __name__ for name in modules)
