"""Finds what a command is about: requests from SOURCE, the config and the flags, or one cache."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from materialize.building.options import FLAGS, REFERENCES, Flag, place_of
from materialize.building.request import Request, make_request
from materialize.cache.loading import open_for_python
from materialize.cli.project import Importer, find_config, suggestion
from materialize.cli.terminal import codec_pairs, keyword, literal, sample_count
from materialize.errors import CacheNotFoundError, UsageError
from materialize.storage.folder import is_ours
from materialize.storage.places import open_store
from materialize.storage.stores import Store

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _click_option(name: str, flag: Flag) -> Any:
    """A flag that is left out has no value, so that the config's shows through."""
    word = (flag.name or name).replace("_", "-")
    if flag.type is bool:
        return click.option(f"--{word}/--no-{word}", name, default=None, help=flag.help)
    return click.option(
        f"--{word}",
        name,
        type=click.Choice(flag.type) if isinstance(flag.type, tuple) else flag.type,
        metavar=flag.metavar,
        multiple=flag.repeats,
        help=flag.help,
    )


_PARAMETERS = (
    click.argument("targets", nargs=-1, metavar="[SOURCE | NAME...]"),
    click.option("--config", metavar="FILE", help="TOML file of caches [default: pyproject.toml]."),
    click.option("-n", "--n", metavar="N|all", help="Samples to store; all, of a finite source."),
    click.option(
        "--path", metavar="PATH", help="The cache's folder [default: named after its key]."
    ),
    *(_click_option(name, flag) for name, flag in FLAGS.items()),
)


def build_parameters(command: _Command) -> _Command:
    for parameter in reversed(_PARAMETERS):
        command = parameter(command)
    return command


@dataclass(frozen=True)
class Job:
    """One cache that was asked for. Its source is not imported until it is opened."""

    name: str
    base: Path
    options: dict[str, Any]
    # The working folder, and the options that were given there as flags.
    here: Path
    flags: frozenset[str]
    # Says which table of the config a mistake is in.
    origin: str = ""

    @property
    def place(self) -> Path | str | None:
        """The folder or URL that it names, if any."""
        path: str | None = self.options.get("path")
        if not path:
            return None
        return path if "://" in path else self.base / Path(path).expanduser()

    @contextlib.contextmanager
    def opened(self, refresh: bool = False) -> Iterator[Request]:
        """Works in `base`, so that the source's relative paths hold wherever the command runs."""
        options = dict(self.options)
        with _working_in(self.base), Importer() as importer:
            try:
                if "n" not in options:
                    raise UsageError("Say how many samples to store, as -n 10000 or -n all.")
                options["n"] = sample_count(options["n"])
                options["source"] = importer.find("SOURCE", options["source"], self.base)
                for name in REFERENCES:
                    if name in options:
                        base = self.here if name in self.flags else self.base
                        options[name] = importer.find(name, options[name], base)
                request = make_request(**options, refresh=refresh)
            except UsageError as error:
                raise UsageError(f"{self.origin}{error}") from None
            yield request


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    earlier = Path.cwd()
    if root := os.environ.get("MATERIALIZE_CACHE_DIR"):
        os.environ["MATERIALIZE_CACHE_DIR"] = str(Path(root).expanduser().absolute())
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(earlier)


def jobs_of(targets: tuple[str, ...], config: str | None, **flags: Any) -> list[Job]:
    given, here = _given(flags), Path.cwd()
    if any(":" in target or target.endswith(".py") for target in targets):
        if len(targets) > 1 or config:
            raise UsageError("Give one SOURCE, or names of caches in a config file, but not both.")
        return [Job(targets[0], here, {**given, "source": targets[0]}, here, frozenset(given))]

    file, caches = find_config(config)
    jobs = []
    for name in dict.fromkeys(targets or caches):
        if name not in caches:
            raise UsageError(
                f"{file} has no cache {name!r}.{suggestion(name, caches)} It lists "
                f"{', '.join(caches)}. A SOURCE is written package.module:name or file.py:name."
            )
        options = _overridden(caches[name], given)
        origin = f"{file}, cache {name!r}: "
        jobs.append(Job(name, file.parent, options, here, frozenset(given), origin))
    _refuse_shared_paths(jobs)
    return jobs


def _overridden(configured: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A flag overrides one entry of a table, such as kwargs, and any other option whole."""
    options = {**configured, **given}
    for name, value in given.items():
        if isinstance(value, dict) and isinstance(configured.get(name), dict):
            options[name] = {**configured[name], **value}
    return options


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were passed, as build options that no longer depend on the working folder."""
    readers: dict[str, Callable[[Any], Any]] = {
        "args": lambda texts: [*map(literal, texts)],
        "kwargs": lambda texts: dict(map(keyword, texts)),
        "codecs": codec_pairs,
        "path": lambda text: open_store(text).url,
        "cache_from": lambda texts: [place_of("--cache-from", text) for text in texts],
        "depends_on": lambda texts: [Path(text).expanduser().absolute() for text in texts],
    }
    return {
        name: readers[name](value) if name in readers else value
        for name, value in flags.items()
        if value not in (None, ())
    }


def _refuse_shared_paths(jobs: list[Job]) -> None:
    owners: dict[str, str] = {}
    for job in jobs:
        if job.place:
            place = job.place if isinstance(job.place, str) else os.path.realpath(job.place)
            if owners.setdefault(place, job.name) != job.name:
                raise UsageError(
                    f"Caches {owners[place]!r} and {job.name!r} would share {place}. "
                    "Give each a path of its own, or name just one of them."
                )


place_argument = click.argument("path", metavar="PATH|NAME")
config_option = click.option(
    "--config", metavar="FILE", help="TOML file that has the NAME [default: pyproject.toml]."
)


class Place(NamedTuple):
    store: Store
    # The config's entry, if the cache was given by its name.
    job: Job | None = None


def find_place(target: str, config: str | None) -> Place:
    """A folder that holds a cache wins over a name, unless --config says that a name is meant."""
    if config is not None:
        return _named_place(target, config)
    if "://" in target or _holds_a_cache(Path(target).expanduser()):
        return Place(open_for_python(target))
    try:
        file, caches = find_config(None)
    except UsageError:
        # With no list of caches it can only be a path. --config shows what is wrong with a list.
        return Place(open_for_python(target))
    if target in caches:
        return _named_place(target, None)
    raise CacheNotFoundError(
        f"There is no cache at {open_for_python(target).url}, and {file} has none named "
        f"{target!r}.{suggestion(target, caches)} It lists {', '.join(caches)}."
    )


def _holds_a_cache(folder: Path) -> bool:
    return folder.is_dir() and any(is_ours(entry.name) for entry in folder.iterdir())


def _named_place(name: str, config: str | None) -> Place:
    (job,) = jobs_of((name,), config)
    if job.place:
        return Place(open_for_python(job.place), job)
    # The folder is named after the key, and only the source can give that.
    with opened_quietly(job) as request:
        return Place(open_for_python(request.url), job)


@contextlib.contextmanager
def opened_quietly(job: Job) -> Iterator[Request]:
    """What the source's module prints goes to standard error, so that JSON stays readable."""
    with contextlib.redirect_stdout(sys.stderr), job.opened() as request:
        yield request
