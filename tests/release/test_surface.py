"""What a release offers stays. Never edit a release's list; add lines to surface-next.txt."""

import dataclasses
import inspect
from pathlib import Path

import materialize
from materialize.cli.main import main


def parameters(name, function):
    for position, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({key}{default}) by {place}"


def surface():
    for name in materialize.__all__:
        thing = getattr(materialize, name)
        if inspect.isfunction(thing):
            yield from parameters(name, thing)
        elif issubclass(thing, Exception):
            yield from (f"{name} is a {base.__name__}" for base in thing.__bases__)
        else:
            if dataclasses.is_dataclass(thing):
                yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
            for member, value in vars(thing).items():
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isfunction(value):
                        yield from parameters(f"{name}.{member}", value)
    for name, command in main.commands.items():
        for option in command.params:
            yield from (
                f"materialize {name} {flag}" for flag in option.opts + option.secondary_opts
            )


def test_the_public_surface_is_pinned():
    lists = Path(__file__).parent.glob("surface-*.txt")
    pinned = [line for listed in lists for line in listed.read_text().splitlines()]
    assert sorted(surface()) == sorted(pinned)
