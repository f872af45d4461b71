"""Watches which data files a source opens, and says later which of them have changed.

The record maps each file's name (see keys.scope) to the hash of its content. It is no part of the
key, since it is known only once the source has run. An audit hook sees what Python opens, and
keys.native hears of the rest.
"""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from materialize.keys.files import (
    LARGE_FILE,
    digests_as_read,
    file_digests,
    regular_file,
    sampled_digest,
    save_digests,
    stamp_of,
)
from materialize.keys.libraries.caches import INPUTS, SAMPLES, entry_for, entry_now, names_a_cache
from materialize.keys.native import Listener
from materialize.keys.scope import ReadScope
from materialize.storage.folder import is_ours as is_a_caches
from materialize.storage.manifest import MANIFEST
from materialize.storage.records import OWN_OUTPUT, SAMPLED, UNSTEADY
from materialize.storage.snapshots import CACHE_USE

# The stamp with which this process last read each of the first so many files.
_REMEMBERED_READS = 10_000
_last_read: dict[str, str] = {}
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_REMEMBERED_USES = 64
_LISTING = frozenset({"os.listdir", "os.scandir"})
_SPAWNING = frozenset({"subprocess.Popen", "os.system", "os.fork", "os.posix_spawn"})
_EVENTS = frozenset({"open", "os.rename", "sqlite3.connect", CACHE_USE}) | _LISTING | _SPAWNING


@dataclass
class _Sighting:
    """A file as it was when the source first opened it."""

    name: str
    stamp: str
    # Whether a later change would be the source's own doing: it opened the file for update, or
    # the file appeared during the build, as one does that native code or a subprocess writes.
    may_be_output: bool
    # Whether only native code has opened it, and whether that may have been another process's.
    is_native: bool = True
    is_doubtful: bool = True


class Watcher:
    """Notes the files that are opened in `watching()`, or by threads that start later."""

    def __init__(self, scope: ReadScope, listener: Listener | None = None) -> None:
        self._scope, self._listener = scope, listener
        # The names of those files that only another process may have opened.
        self.doubtful: set[str] = set()
        self._lock = threading.RLock()
        self._outer: list[Watcher | None] = []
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
            self._note_read(path, for_update=False, is_native=True)
        self._presumed = set(self._seen)

    def watching(self) -> "Watcher":
        """A context. It is entered for every sample, so it is not written as a generator."""
        return self

    def __enter__(self) -> None:
        self._hear(may_have_idled=True)
        self._outer.append(_this_thread.watcher)
        _this_thread.watcher = self

    def __exit__(self, *_: object) -> None:
        _this_thread.watcher = self._outer.pop()
        self._hear()

    def _hear(self, may_have_idled: bool = False) -> None:
        for opened in self._listener.heard(may_have_idled=may_have_idled) if self._listener else ():
            is_known = _absolute(opened.path) in self._seen
            if opened.was_written and opened.is_ours:
                self._note_write(opened.path)
            elif opened.was_written and not is_known:
                continue
            elif opened.is_ours or not self._scope.is_document(opened.path):
                # One that is still open may be open for writing.
                for_update = not (opened.is_ours or opened.was_closed or is_known)
                self._note_read(opened.path, for_update, is_native=True, is_ours=opened.is_ours)

    def take(self) -> dict[str, str]:
        """What was learned since the last call, for `add_reads`."""
        if not self._pending and not self._of_caches:
            return {}
        with self._lock:
            paths, self._pending = sorted(self._pending), set()
            news, self._of_caches = self._of_caches, {}
        if not paths:
            return news
        with _unwatched():
            digests = self._digests([path for path in paths if path not in self._outputs])
        # Left in the queue, the hashing's own events would hide the next read of those files.
        self._hear()
        for path in paths:
            if entry := self._entry(path, digests.get(path)):
                news[self._seen[path].name] = entry
                self._reported.add(path)
                if path in _last_read or len(_last_read) < _REMEMBERED_READS:
                    _last_read[path] = self._seen[path].stamp
                if self._seen[path].is_doubtful:
                    self.doubtful.add(self._seen[path].name)
        return news

    def _digests(self, paths: list[str]) -> dict[str, str | None]:
        native = ((path, regular_file(path)) for path in paths if self._seen[path].is_native)
        large = {path for path, status in native if status and status.st_size > LARGE_FILE}
        others = [path for path in paths if path not in large]
        digests = dict(zip(others, digests_as_read(others), strict=True))
        return digests | {path: sampled_digest(path) for path in large}

    def _entry(self, path: str, digest: str | None) -> str | None:
        sighting, status = self._seen[path], regular_file(path)
        changed = status is not None and stamp_of(status) != sighting.stamp
        if changed and sighting.may_be_output:
            self._outputs.add(path)
        if path in self._outputs:
            # Another watcher of this build may have reported a presumed file.
            return OWN_OUTPUT if path in self._reported or path in self._presumed else None
        # With a hash from before the change, `add_reads` can tell an edit from a mere touch.
        return UNSTEADY if changed and path not in self._reported else digest

    def _note_read(
        self, opened: str, for_update: bool, is_native: bool = False, is_ours: bool = True
    ) -> None:
        path = _absolute(opened)
        if path in self._outputs or not self._scope.counts(os.path.normpath(path)):
            return
        if is_a_caches(os.path.basename(path)) and (is_native or _is_opening_a_cache()):
            return
        if path.endswith(".py") and (is_native or _is_code(path)):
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
            elif sighting.stamp != stamp_of(status) or (is_ours and sighting.is_doubtful):
                self._pending.add(path)
            sighting.may_be_output |= for_update
            sighting.is_native &= is_native
            if is_ours:
                sighting.is_doubtful = False
                self.doubtful.discard(sighting.name)

    def _note_open(self, opened: str, for_update: bool) -> None:
        self._note_read(opened, for_update)
        if self._listener and self._scope.is_lead(opened):
            with _unwatched():
                self._listener.follow_file(opened)

    def follow(self, texts: Iterable[str]) -> None:
        if self._listener:
            with _unwatched():
                self._listener.follow(texts)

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
        if self._listener:
            self._listener.note_output(path)
        with self._lock:
            if path not in self._outputs and path in self._seen:
                self._pending.add(path)
            self._outputs.add(path)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """For our own reads."""
    outer = _this_thread.is_unwatched
    _this_thread.is_unwatched = True
    try:
        yield
    finally:
        _this_thread.is_unwatched = outer


@functools.lru_cache(maxsize=4)
def early_reads(scope: ReadScope) -> dict[str, None]:
    """The paths of the first files that one build read in this process, other than inputs' own."""
    return {}


def changed_since_read(paths: Iterable[str]) -> list[str]:
    """Those of these files that a source has read in this process, and that have changed since."""
    stamps = ((path, _last_read.get(_absolute(path)), regular_file(path)) for path in paths)
    return [path for path, then, now in stamps if then and now and then != stamp_of(now)]


def _absolute(path: str) -> str:
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path.removeprefix("./"))


class _ThreadState(threading.local):
    watcher: Watcher | None = None
    is_unwatched = False


_this_thread = _ThreadState()
_watchers: "list[weakref.ref[Watcher]]" = []
# Threads that have read for a source. Those of a pool go on to serve the next build.
_helpers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


@dataclass
class _Shared:
    listener: Listener
    users: int = 0


_listeners: dict[tuple[int, ReadScope], _Shared] = {}
_sharing = threading.RLock()


@contextlib.contextmanager
def listening(scope: ReadScope) -> Iterator[Listener]:
    """This process's listener for a build. It lasts as long as any copy of the source does."""
    key = os.getpid(), scope
    with _sharing, _unwatched():
        if key not in _listeners:
            _listeners[key] = _Shared(Listener(scope))
        held = _listeners[key]
        held.users += 1
    try:
        yield held.listener
    finally:
        with _sharing:
            held.users -= 1
            if not held.users:
                _listeners.pop(key).listener.close()
        with _unwatched():
            save_digests()


@functools.cache
def _install_hook() -> None:
    """Python cannot remove a hook, so there is one for the life of the process."""
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    # `_watchers` goes first: as the interpreter exits, this module's globals become None.
    if not _watchers or event not in _EVENTS:
        return
    if event == "open" and not isinstance(args[0], int):
        with contextlib.suppress(OSError, TypeError, ValueError):
            for held in tuple(_listeners.values()):
                held.listener.note_python(os.fsdecode(args[0]))
    for watcher in () if _this_thread.is_unwatched else _watchers_of_this_thread():
        # An error here would come out of the source's own call to `open`.
        with contextlib.suppress(OSError, TypeError, ValueError):
            if event == CACHE_USE:
                watcher._note_caches(*args)
            elif event in _SPAWNING:
                if watcher._listener:
                    watcher._listener.has_children = True
            elif event in _LISTING:
                watcher.follow(() if _is_importing() else [os.fsdecode(args[0] or ".")])
            elif event == "os.rename":
                watcher._note_write(os.fsdecode(args[1]))
            elif event == "sqlite3.connect":
                watcher._note_open(os.fsdecode(args[0]), for_update=True)
            elif args[2] & _WRITING:
                watcher._note_write(os.fsdecode(args[0]))
            else:
                watcher._note_open(os.fsdecode(args[0]), for_update=bool(args[2] & os.O_RDWR))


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
    return _is_opened_through(("materialize.cache.", "materialize.api"))


def _is_code(path: str) -> bool:
    """Whether a Python file is imported or quoted, as opposed to read as a corpus or a config."""
    if _is_opened_through(("importlib._bootstrap", "_frozen_importlib", "linecache", "joblib.")):
        return True
    return path in _files_of_modules(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _files_of_modules(_count: int) -> set[str | None]:
    modules = (one for one in list(sys.modules.values()) if issubclass(type(one), ModuleType))
    # `getattr` would make a lazy module load.
    return {object.__getattribute__(module, "__dict__").get("__file__") for module in modules}


def _is_opened_through(modules: tuple[str, ...]) -> bool:
    """Looks no further than the nearest code that is neither ours nor Python's."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(modules):
            return True
        if module.partition(".")[0] not in {"materialize", *sys.stdlib_module_names}:
            return False
    return False


def _is_importing() -> bool:
    """Whether the event comes from the import system, which lists every folder on its path."""
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    return any(name.startswith(("importlib", "_frozen_importlib")) for name in modules)


def _is_our_own_thread() -> bool:
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    return any(name.startswith("materialize.") and name != __name__ for name in modules)


def changed_files(scope: ReadScope, reads: Mapping[str, str]) -> dict[str, str]:
    """A line for each recorded file that now has other content. An absent file is no change."""
    paths = {name: scope.path_of(name) for name, entry in reads.items() if entry != OWN_OUTPUT}
    of_caches = {name: paths.pop(name) for name in [*paths] if names_a_cache(name)}
    changes = {}
    for name, path in of_caches.items():
        if scope.counts_cache(path) and entry_now(path) not in (None, reads[name]):
            place = name.rpartition("/")[0]
            changes[name] = f"the cache {place}, which the source reads, changed"
    whole = {name: path for name, path in paths.items() if SAMPLED not in reads[name]}
    digests = dict(zip(whole, file_digests(whole.values()), strict=True))
    for name, path in paths.items():
        digest = digests[name] if name in whole else sampled_digest(path, reads[name])
        if digest not in (None, reads[name]) and scope.counts(os.path.normpath(path)):
            when = " while the cache was being built" if reads[name] == UNSTEADY else ""
            shown = name.removeprefix("./")
            changes[name] = f"the file {shown}, which the source reads, changed{when}"
    return changes
