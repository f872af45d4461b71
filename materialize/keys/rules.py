"""What a walk knows of the source as a whole, for those who decide what counts of a value."""

from dataclasses import dataclass, field
from typing import Any

from materialize.keys.project import Project


@dataclass
class Reach:
    """The user's code that a walk has reached so far."""

    # Every global, attribute and imported name, and every piece of text that could be a name.
    names: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    # The attributes that it reads, and the members of modules that it imports by name.
    attributes: set[str] = field(default_factory=set)
    imported_names: set[str] = field(default_factory=set)
    # The names whose values it uses whole, and may hand to other code.
    passed_on: set[str] = field(default_factory=set)
    # The libraries that it mentions, and the user's modules that it lies in.
    mentions: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    # The first pieces of text among its values, and whether a `functools.cache` holds anything.
    texts: set[str] = field(default_factory=set)
    has_filled_cache: bool = False
    # Each object that was hashed, by id, with its digest. Holding it keeps the id its own.
    seen: dict[int, tuple[Any, str]] = field(default_factory=dict)

    @property
    def is_reflective(self) -> bool:
        """Whether the code may get at an attribute without naming it."""
        return not self.names.isdisjoint(("getattr", "vars", "__dict__", "attrgetter"))


@dataclass
class Rules:
    project: Project
    # Whether the source's own generators are reseeded for every item, as a split source's are.
    reseeded: bool = False
    # Whether to make the key as the first release did, to recognise a cache that it built.
    as_released: bool = False
    # Whether the two ways differ for this source.
    differs_from_release: bool = False
    # The ids of generators that a transform is known to have had seeded by the system.
    unseeded: set[int] = field(default_factory=set)
    # The ids of OmegaConf configs that count whole, and not only by a part.
    whole_configs: set[int] = field(default_factory=set)
    # Sets of command-line flags that the source holds, of which it may read any.
    flag_sets: list[Any] = field(default_factory=list)

    def uses_new_rule(self) -> bool:
        """Whether to apply a rule that the first release lacked. Ask only if it would apply."""
        self.differs_from_release = True
        return not self.as_released
