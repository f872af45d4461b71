"""Runs a build beside the trainer: in a process of its own, or else in a thread."""

import contextlib
import dataclasses
import pickle
import threading
from typing import Protocol

from materialize.building.builder import ensure
from materialize.building.checks.rehearsal import LOST_SETTING, rehearse_builder
from materialize.building.process import POLL_SECONDS, Died, Process, count_samples_made
from materialize.building.request import Request
from materialize.building.stopping import Stopped, stoppable
from materialize.errors import MaterializeWarning, SourceError, warn
from materialize.sources.kinds import Kind, kind_of
from materialize.sources.shipping import Unshippable, ship

# How long a builder gets to put its files in order. Killing it loses nothing that is committed.
_GRACE_SECONDS = 5


class Background(Protocol):
    def run(self) -> None:
        """Returns when the build has ended or stopped, and raises what it raised."""

    def stop(self) -> None: ...

    def samples_made(self) -> int:
        """How many samples it has drawn and put in place. Those that it found do not count."""


def start(request: Request) -> Background:
    try:
        bare = dataclasses.replace(request, running=contextlib.nullcontext)
        payload = ship(bare, request.recipe.modules)
    except Unshippable as reason:
        warn(
            f"The source cannot be sent to another process ({reason}), so it runs in a thread: it "
            "shares the trainer's GIL and global random generators. Pass a function that creates "
            "that object itself."
        )
        return _InThread(request)
    if kind_of(request.recipe.source) is Kind.ITERATOR:
        # A rehearsal would use up its first sample.
        return _InChildProcess(payload, Process())
    with contextlib.ExitStack() as unless_it_builds:
        child = unless_it_builds.enter_context(Process())
        objection, child_can_build = rehearse_builder(request, child)
        if child_can_build:
            unless_it_builds.pop_all()
            return _InChildProcess(payload, child)
    if not objection:
        return _InChildProcess(payload, Process())
    warn(
        f"The source runs in a thread, and shares the trainer's GIL and global random "
        f"generators, since {objection}. {LOST_SETTING} to give it a process of its own."
    )
    return _InThread(_without_workers(request))


def _without_workers(request: Request) -> Request:
    return dataclasses.replace(request, options=dataclasses.replace(request.options, workers=1))


class _InThread:
    def __init__(self, request: Request) -> None:
        self._request = dataclasses.replace(request, count_new_samples=self._count)
        self._stop = threading.Event()
        self._made = 0

    def run(self) -> None:
        with contextlib.suppress(Stopped):
            ensure(self._request, self._stop)

    def stop(self) -> None:
        self._stop.set()

    def samples_made(self) -> int:
        return self._made

    def _count(self, samples: int) -> None:
        self._made += samples


class _InChildProcess:
    def __init__(self, payload: bytes, child: Process) -> None:
        self._payload, self._child = payload, child
        self._stopping, self._ended = False, threading.Event()

    def run(self) -> None:
        try:
            self._child.start(_build_until_stopped, self._payload)
            del self._payload
            self._wait()
        except Died as death:
            if not self._stopping:
                raise SourceError(
                    f"The background builder died: it {death}. "
                    "Finished samples are kept; start it again."
                ) from None
        finally:
            self._child.close()
            self._ended.set()

    def _wait(self) -> None:
        while True:
            # Where warnings are errors, one raised in this thread would reach nobody.
            with contextlib.suppress(MaterializeWarning):
                if self._child.poll(POLL_SECONDS):
                    return

    def stop(self) -> None:
        self._stopping = True
        self._child.terminate()
        if not self._ended.wait(_GRACE_SECONDS):
            self._child.kill()

    def samples_made(self) -> int:
        return self._child.samples_made


def _build_until_stopped(payload: bytes) -> None:
    with contextlib.suppress(Stopped), stoppable() as stop:
        request = pickle.loads(payload)
        ensure(dataclasses.replace(request, count_new_samples=count_samples_made), stop)
