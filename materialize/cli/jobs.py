"""Turns SOURCE, the config file and the build flags into requests."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from materialize.building.request import Request, make_request
from materialize.cli.config import find_config
from materialize.cli.importing import Importer, suggestion
from materialize.cli.values import keyword, literal, sample_count
from materialize.errors import UsageError
from materialize.storage.stores import open_store

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _option(*names: str, help: str, **settings: Any) -> Any:
    """A flag that is left out has no value, so that the config's shows through."""
    return click.option(*names, help=help, default=None, **settings)


_PARAMETERS = (
    click.argument("targets", nargs=-1, metavar="[SOURCE | NAME...]"),
    _option("--config", metavar="FILE", help="TOML file of caches [default: pyproject.toml]."),
    _option("-n", "--n", metavar="N|all", help="Samples to store; all, of a finite source."),
    _option("--path", metavar="PATH", help="The cache's folder [default: named after its key]."),
    _option("--arg", "args", metavar="VALUE", multiple=True, help="Argument for the source."),
    _option(
        "--kwarg",
        "kwargs",
        metavar="NAME=VALUE",
        multiple=True,
        help="Keyword argument. Both kinds repeat, and are Python literals or else text.",
    ),
    _option("--format", type=click.Choice(["tf", "hdf5"]), help="[default: as stored, else tf]"),
    _option("--seed", type=int, help="Seeds the source's randomness [default: 0]."),
    _option(
        "--independent/--no-independent",
        help="Every sample is an independent random draw, so any core can make it.",
    ),
    _option("--workers", type=int, help="Processes [default: all cores, if the source splits]."),
    _option("--batched/--no-batched", help="The source yields batches; store their samples."),
    _option("--signature", metavar="MODULE:NAME", help="Where the tf.TensorSpecs are defined."),
    _option("--version", metavar="LABEL", help="A label of yours that joins the key."),
    _option(
        "--depends-on",
        metavar="PATH",
        multiple=True,
        help="Input file or folder whose content joins the key. Repeats.",
    ),
    _option(
        "--on-stale",
        type=click.Choice(["error", "rebuild", "reuse"]),
        help="What to do with a cache from another source [default: error].",
    ),
    _option("--shard-size", metavar="SIZE", help="Such as 500MB [default: 2GiB]."),
    _option("--progress/--no-progress", help="[default: a bar in a terminal, lines in a log]"),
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
    signature_base: Path
    # Says which table of the config a mistake is in.
    origin: str = ""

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
                if reference := options.get("signature"):
                    options["signature"] = importer.find(
                        "signature", reference, self.signature_base
                    )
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


def plan(targets: tuple[str, ...], config: str | None, **flags: Any) -> list[Job]:
    given, here = _given(flags), Path.cwd()
    if any(":" in target or target.endswith(".py") for target in targets):
        if len(targets) > 1 or config:
            raise UsageError("Give one SOURCE, or names of caches in a config file, but not both.")
        return [Job(targets[0], here, {**given, "source": targets[0]}, here)]

    file, caches = find_config(config)
    jobs = []
    for name in dict.fromkeys(targets or caches):
        if name not in caches:
            raise UsageError(
                f"{file} has no cache {name!r}.{suggestion(name, caches)} It lists "
                f"{', '.join(caches)}. A SOURCE is written package.module:name or file.py:name."
            )
        kwargs = {**caches[name].get("kwargs", {}), **given.get("kwargs", {})}
        options = {**caches[name], **given, "kwargs": kwargs}
        signature_base = here if "signature" in given else file.parent
        jobs.append(Job(name, file.parent, options, signature_base, f"{file}, cache {name!r}: "))
    _refuse_shared_paths(jobs)
    return jobs


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were passed, as build options that no longer depend on the working folder."""
    readers: dict[str, Callable[[Any], Any]] = {
        "args": lambda texts: [*map(literal, texts)],
        "kwargs": lambda texts: dict(map(keyword, texts)),
        "path": lambda text: open_store(text).url,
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
        if path := job.options.get("path"):
            place = path if "://" in path else os.path.realpath(job.base / Path(path).expanduser())
            if owners.setdefault(place, job.name) != job.name:
                raise UsageError(
                    f"Caches {owners[place]!r} and {job.name!r} would share {place}. "
                    "Give each a path of its own, or name just one of them."
                )
