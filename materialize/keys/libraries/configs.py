"""Settings that a library holds: absl's flags, gin, OmegaConf and Hydra, and ml_collections."""

import copy
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from materialize.keys.objects import as_pickle_sees
from materialize.keys.parts import Attributes
from materialize.keys.project import Reach, Rules
from materialize.sources.kinds import is_a


class Setting(NamedTuple):
    """A value that reaches the source through a library, and not by a variable."""

    # The ingredient's name, and the path by which `ignore=` can name it.
    name: str
    variable: tuple[str, ...]
    value: Any


_READ_ALL = frozenset({"flag_values_dict", "flags_into_string", "flags_by_module_dict"})


def of_absl(value: Any, rules: Rules) -> Any:
    """absl's flags. Only those that the source's code names count."""
    # A flag's own `value` can be read before the command line is parsed. It is the default then.
    if is_a(value, "absl", "FlagHolder") and rules.uses_new_rule():
        return "flag", value._flagvalues[value.name].value
    if is_a(value, "absl", "Flag") and rules.uses_new_rule():
        return "flag", value.value
    if is_a(value, "absl", "FlagValues") and rules.uses_new_rule():
        rules.flag_sets.append(value)
        return "flags"
    return None


def absl_settings(rules: Rules) -> Iterator[Setting]:
    reach, flag_sets = rules.reach, list(rules.flag_sets)
    module = sys.modules.get("absl.flags")
    # `flags.FLAGS.size` reaches them through the module.
    if module and not flag_sets and "FLAGS" in reach.names and "absl" in reach.mentions:
        flag_sets.append(module.FLAGS)
    # Only such code can write `FLAGS["size"]` or `getattr(FLAGS, name)`.
    is_used_whole = "FLAGS" in reach.passed_on or "FLAGS" not in reach.names
    for flags in flag_sets:
        names = reach.attributes.intersection(flags)
        if is_used_whole:
            names |= reach.words.intersection(flags)
        if (is_used_whole and reach.is_reflective) or reach.names & _READ_ALL:
            names.update(_defined_by_the_user(flags, rules))
        for name in sorted(names):
            yield Setting(f"the flag --{name}", ("FLAGS", name), flags[name].value)


def _defined_by_the_user(flags: Any, rules: Rules) -> Iterator[str]:
    for module_name, defined in flags.flags_by_module_dict().items():
        # A script's flags are listed under its path.
        module = sys.modules.get(module_name)
        if module is None or rules.project.owns(vars(module)):
            yield from (flag.name for flag in defined if flag.name in flags)


_READ_ANY = frozenset({"query_parameter", "get_configurable", "get_bindings"})


def of_gin(value: Any, rules: Rules) -> Any:
    """What `%NAME` or `@name` in a binding stands for."""
    if not is_a(value, "gin", "ConfigurableReference"):
        return None
    config = sys.modules["gin.config"]
    scope, selector = value.config_key
    if selector == "gin.macro":
        return "macro", config._CONFIG.get(value.config_key, {}).get("value")
    if selector == "gin.constant":
        return "constant", config._CONSTANTS[scope]
    return "reference", scope, value.evaluate, value.configurable.wrapper


def gin_settings(reach: Reach) -> Iterator[Setting]:
    """The bindings, in any scope, of each configurable that the source reaches."""
    config = sys.modules.get("gin.config")
    if config is None:
        return
    reads_any = "gin" in reach.mentions and not _READ_ANY.isdisjoint(reach.names)
    for (scope, selector), bindings in sorted(config._CONFIG.items()):
        configurable = config._REGISTRY[selector]
        is_reached = (
            id(configurable.wrapper) in reach.seen or id(configurable.wrapped) in reach.seen
        )
        if not is_reached and not reads_any:
            continue
        if scope and config.current_scope():
            yield Setting("the gin scope", (), config.current_scope_str())
        # The selector names the module, which is `__main__` only when it is run as a script.
        target = f"{scope}/{configurable.name}" if scope else configurable.name
        for parameter, value in sorted(bindings.items()):
            name = f"the gin binding {target}.{parameter}"
            yield Setting(name, (configurable.name, parameter), value)


def of_omegaconf(value: Any, rules: Rules) -> Any:
    """OmegaConf and Hydra, in which every part of a config points back to the whole."""
    if is_a(value, "omegaconf", "Metadata"):
        return _without_the_clock(value, rules)
    if not is_a(value, "omegaconf", "Node"):
        return None
    root = value._get_root() if value._get_parent() is not None else value
    is_part = is_a(value, "omegaconf", "Container") and root is not value
    if is_part and id(root) not in rules.whole_configs and rules.uses_new_rule():
        return "config", _resolved(value)
    rules.whole_configs.add(id(root))
    return as_pickle_sees(value, rules, contents=("_content", "_val"))


def _without_the_clock(metadata: Any, rules: Rules) -> Any:
    """Hydra names each run's folder by `${now:...}`, and the config remembers the answer."""
    if "now" not in metadata.resolver_cache or not rules.uses_new_rule():
        return None
    timeless = copy.copy(metadata)
    timeless.resolver_cache = copy.copy(metadata.resolver_cache)
    del timeless.resolver_cache["now"]
    return as_pickle_sees(timeless, rules)


def _resolved(config: Any) -> Any:
    """The settings under a node, with what its interpolations take from the rest."""
    if config._is_none() or config._is_missing():
        return config._value()
    if is_a(config, "omegaconf", "ListConfig"):
        return [_child(config, number) for number in range(len(config))]
    return Attributes({key: _child(config, key) for key in config})


def _child(config: Any, key: Any) -> Any:
    try:
        value = config[key]
    except sys.modules["omegaconf.errors"].OmegaConfBaseException:
        # It is missing or cannot be resolved, so the source cannot be reading it either.
        return config._get_node(key)._value()
    return _resolved(value) if is_a(value, "omegaconf", "Container") else value


def of_ml_collections(value: Any, rules: Rules) -> Any:
    """ml_collections, so that the path to a setting is `cfg.lr` and not `cfg._fields['lr']`."""
    if is_a(value, "ml_collections", "ConfigDict"):
        return as_pickle_sees(value, rules, contents=("_fields", "_configdict"))
    return None
