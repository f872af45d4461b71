"""Seeds every random generator that a source may draw from, and puts the caller's back.

The global generators belong to the whole process, so running sources take turns with them:

    with seeder.turn:
        seeder.reseed("item", 3)
        ...

State is swapped only when another source has had a turn in between, so one source that runs
alone pays for a lock and no more.
"""

import contextlib
import importlib
import os
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from materialize.sources.generators import (
    LIBRARIES,
    Library,
    Patch,
    Restore,
    forget_cached_ops,
    is_fresh,
    seed_of,
)
from materialize.sources.recipe import (
    OwnGenerator,
    find_own_generators,
    find_unseeded_generators,
)
from materialize.sources.seeds import Seeds


class _ImportWatcher:
    """Calls `imported(package)` as such an import ends, if `is_wanted()` was true as it began."""

    def __init__(
        self,
        packages: Collection[str],
        is_wanted: Callable[[], bool],
        imported: Callable[[str], None],
    ) -> None:
        self._packages, self._is_wanted, self._imported = packages, is_wanted, imported
        self._theirs = sys.meta_path

    def install(self) -> None:
        # In a list of its own: if one got shorter, an import in another thread would skip a finder.
        if self not in sys.meta_path:
            self._theirs = sys.meta_path
            sys.meta_path = [self, *self._theirs]

    def remove(self) -> None:
        if self in sys.meta_path:
            self._theirs[:] = [finder for finder in sys.meta_path if finder is not self]
            sys.meta_path = self._theirs

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._packages or not self._is_wanted():
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader

        def run_and_tell(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._imported(name)

        loader.exec_module = run_and_tell
        return spec


# A source whose code names one of these gets it imported before its first draw.
LAZY_LIBRARIES = ("tensorflow", "keras")
_MOST_UNSEEDED = 64
_REMEDIES = {
    "gymnasium": "env.reset(seed=s) does not seed the action space: call env.action_space.seed(s) "
    "as well."
}


class Unseeded(NamedTuple):
    """A generator that was made with no seed while a source ran."""

    warning: str
    is_a_librarys: bool


class Seeder:
    """The random state of one running copy of a source. Use it only inside `with turn:`."""

    def __init__(self, seed: int, mentions: frozenset[str], modules: frozenset[str]) -> None:
        self._seed, self._mentions, self._modules = seed, mentions, modules
        self._seeds = Seeds(seed, "set-up", 0)
        self.turn = _Turn(self)
        # What a source's `rng` parameter gets. It is reseeded in place.
        self.rng = np.random.default_rng(seed)
        # The source's own generators: those that `reseed` seeds, and all that are to be put back.
        self.seeded: list[OwnGenerator] = []
        self._borrowed: dict[OwnGenerator, Restore] = {}
        # The generators that it has made with no seed, by the seed that the system gave them.
        self._made_unseeded: dict[int, Unseeded] = {}
        # Where this source had got to, while another has the generators.
        self._own_left_at: list[Restore] = []
        self._globals_left_at: dict[Library, Restore] = {}
        for package in mentions.intersection(LAZY_LIBRARIES):
            with contextlib.suppress(ImportError):
                importlib.import_module(package)

    def start(self) -> None:
        if "tensorflow" in self._mentions:
            forget_cached_ops()
        self.reseed("set-up")

    def reseed(self, purpose: str, index: int | str = 0) -> None:
        seeds = self._seeds = Seeds(self._seed, purpose, index)
        for library in LIBRARIES:
            if library.is_loaded():
                self.seed_library(library)
        self.rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": seeds.rng, "inc": seeds.python | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        for number, own in enumerate(self.seeded):
            own.library.seed_generator(own.generator, seeds.named(number))

    def seed_library(self, library: Library) -> None:
        loan = _this_thread.loan if library.per_thread else _process.loan
        loan.include(library)
        library.attempt(library.seed, self._seeds, self._mentions)

    def remember(self, *roots: Any) -> list[OwnGenerator]:
        """Notes the state of the generators that these objects keep, for `hand_back`."""
        found = find_own_generators(roots, self._modules)
        found = [own for own in found if own.generator is not self.rng]
        for own in found:
            if own not in self._borrowed:
                self._borrowed[own] = own.save()
        return found

    def take_over(self, *roots: Any) -> None:
        """From now on, seeds those generators too."""
        self.seeded = self.remember(*roots)
        for own in self.seeded if self._made_unseeded else ():
            if isinstance(own.generator, np.random.Generator) and is_fresh(own.generator):
                self._made_unseeded.pop(seed_of(own.generator), None)

    def seed_the_unseeded(self, *roots: Any) -> None:
        """For an ordered source, which keeps every generator that its author has seeded."""
        for number, own in enumerate(find_unseeded_generators(roots, self._modules)):
            if own not in self._borrowed:
                self._borrowed[own] = own.save()
            own.library.seed_generator(own.generator, self._seeds.named(f"unseeded {number}"))

    def note_unseeded(self, seed: int, maker: FrameType) -> None:
        if len(self._made_unseeded) < _MOST_UNSEEDED and (one := _unseeded(maker, self._modules)):
            self._made_unseeded[seed] = one

    def take_unseeded(self) -> Unseeded | None:
        """A generator made since the last call, unless we took it over before it was drawn from."""
        made, self._made_unseeded = self._made_unseeded, {}
        return next(iter(made.values()), None)

    def hand_back(self) -> None:
        """Puts the source's own generators back as they were, and leaves them alone."""
        for restore in self._borrowed.values():
            restore()
        self._borrowed, self.seeded = {}, []

    def close(self) -> None:
        """Gives the caller back its generators. It needs no turn."""
        with _process.lock:
            for loan in (_process.loan, _this_thread.loan):
                if loan.holder is self:
                    loan.end()
            _process.open.discard(self)
            if not _process.open:
                _remove_marks()

    def pause(self, libraries: list[Library], own_too: bool) -> None:
        for library in libraries:
            self._globals_left_at[library] = _set_aside(library)
        if own_too:
            self._own_left_at = [own.save() for own in self._borrowed]
            for restore in self._borrowed.values():
                restore()

    def resume(self, libraries: list[Library], own_too: bool) -> None:
        for library in libraries:
            if library in self._globals_left_at:
                self._globals_left_at.pop(library)()
            else:
                self.seed_library(library)
        if own_too:
            self._borrowed = {own: own.save() for own in self._borrowed}
            for restore in self._own_left_at:
                restore()


def _set_aside(library: Library) -> Restore:
    restore: Restore | None = library.attempt(library.set_aside)
    return restore or (lambda: None)


class _Loan:
    """The global generators of the process, or of one thread, while a source has them."""

    def __init__(self, per_thread: bool) -> None:
        self._per_thread = per_thread
        self.holder: Seeder | None = None
        self._callers_state: dict[Library, Restore] = {}

    def include(self, library: Library) -> None:
        if library not in self._callers_state:
            self._callers_state[library] = _set_aside(library)

    def pass_to(self, seeder: Seeder) -> None:
        if self.holder is seeder:
            return
        self.end()
        self.holder = seeder
        libraries = [
            library
            for library in LIBRARIES
            if library.per_thread == self._per_thread and library.is_loaded()
        ]
        for library in libraries:
            self.include(library)
        seeder.resume(libraries, own_too=not self._per_thread)

    def end(self) -> None:
        if self.holder is not None:
            self.holder.pause(list(self._callers_state), own_too=not self._per_thread)
        for restore in self._callers_state.values():
            restore()
        self.holder, self._callers_state = None, {}


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.loan = _Loan(per_thread=False)
        # Our import finder and patches are in place for as long as there is one of these.
        self.open: weakref.WeakSet[Seeder] = weakref.WeakSet()
        self.patch: Patch | None = None

    def after_fork(self) -> None:
        # The thread that held the lock may not exist in the child.
        if not _this_thread.running:
            self.lock = threading.RLock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loan = _Loan(per_thread=True)
        # The sources whose turn it is. There are several if one of them builds a cache itself.
        self.running: list[Seeder] = []


class _Turn:
    def __init__(self, seeder: Seeder) -> None:
        self._seeder = seeder

    def __enter__(self) -> None:
        _process.lock.acquire()
        try:
            _hand_to(self._seeder)
            _this_thread.running.append(self._seeder)
        except BaseException:
            _process.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            running = _this_thread.running
            running.pop()
            if running:
                _hand_to(running[-1])
        finally:
            _process.lock.release()


@contextlib.contextmanager
def between_turns() -> Iterator[None]:
    """No source runs in another thread meanwhile, and all generators are as the caller had them.

    Inside a source's own turn, that source is the caller.
    """
    with _process.lock:
        if not _this_thread.running:
            _process.loan.end()
        yield


def _hand_to(seeder: Seeder) -> None:
    if _process.loan.holder is not seeder:
        _process.open.add(seeder)
        _leave_marks()
    _process.loan.pass_to(seeder)
    _this_thread.loan.pass_to(seeder)


def _leave_marks() -> None:
    _watcher.install()
    if _process.patch is None and hasattr(np.random.bit_generator, "randbits"):
        _process.patch = Patch(np.random.bit_generator, "randbits", _noting_unseeded)


def _remove_marks() -> None:
    _watcher.remove()
    for library in LIBRARIES:
        library.release()
    if _process.patch:
        _process.patch.undo()
        _process.patch = None


def _noting_unseeded(randbits: Callable[[int], int]) -> Callable[[int], int]:
    """NumPy calls this for the seed of a generator that was given none."""

    def wrapper(bits: int) -> int:
        seed = randbits(bits)
        if _this_thread.running:
            _this_thread.running[-1].note_unseeded(seed, sys._getframe(1))
        return seed

    return wrapper


def _unseeded(maker: FrameType, modules: frozenset[str]) -> Unseeded | None:
    """None if the seed may go unused: a copy, or a `RandomState(0)`, asks for one and drops it."""
    names = set(maker.f_code.co_names)
    if names.isdisjoint(("default_rng", "SeedSequence")) or names & {"RandomState", "jumped"}:
        return None
    package, where = str(maker.f_globals.get("__name__")).partition(".")[0], ""
    for frame, line in traceback.walk_stack(maker):
        module = str(frame.f_globals.get("__name__"))
        if module in modules:
            where = f" at line {line} of {frame.f_code.co_name}"
            break
        # We seed that one next, or it is a global of a library that is being imported.
        if module == Patch.__module__ or module.startswith("importlib"):
            return None
        if module.startswith("materialize."):
            break
    is_a_librarys = maker.f_globals.get("__name__") not in modules
    remedy = _REMEDIES.get(package, "Give it a seed drawn from an `rng` parameter or np.random.")
    return Unseeded(
        f"{package if is_a_librarys else 'The source'} makes a random generator with no seed{where}"
        f". seed= does not reach it, so each build stores other values. {remedy}",
        is_a_librarys,
    )


def _seed_imported(package: str) -> None:
    for library in LIBRARIES:
        if library.package == package and _this_thread.running:
            _this_thread.running[-1].seed_library(library)


_process, _this_thread = _Process(), _Thread()
_watcher = _ImportWatcher(
    {library.package for library in LIBRARIES}, lambda: bool(_this_thread.running), _seed_imported
)
os.register_at_fork(after_in_child=_process.after_fork)


# NumPy, `secrets` and `random.SystemRandom` call the second of these, and `uuid` the first.
_WAYS_TO_ASK = ((os, "urandom"), (random, "_urandom"))


@dataclass
class EntropyUse:
    seen: bool = False


@contextlib.contextmanager
def watching_entropy() -> Iterator[EntropyUse]:
    """Notices a source asking the system for randomness, as an unseeded generator does.

    It is only a hint: a temporary file's name takes some too, and native code is not seen.
    """
    use, thread = EntropyUse(), threading.get_ident()
    # No other thread may then put the functions back in the wrong order.
    with between_turns(), contextlib.ExitStack() as undo:
        real = os.urandom

        def urandom(size: int, /) -> bytes:
            if threading.get_ident() == thread:
                use.seen = True
            return real(size)

        real_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            # With no seed, it asks the system from native code.
            if a is None and threading.get_ident() == thread:
                use.seen = True
            real_seed(generator, a, version)

        undo.callback(setattr, random.Random, "seed", real_seed)
        random.Random.seed = seed  # type: ignore[assignment, method-assign]
        for module, name in _WAYS_TO_ASK:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, urandom)
        yield use
