"""The record of the data files that a source read, and which of them have changed since.

It maps each file's name (see keys.scope) to the hash of its content. It is no part of the key,
since it is known only once the source has run.
"""

import os
from collections.abc import Mapping

from materialize.keys.files import file_digests
from materialize.keys.libraries.caches import INPUTS, SAMPLES, entry_now
from materialize.keys.scope import ReadScope
from materialize.storage.records import OWN_OUTPUT, UNSTEADY


def changed_files(scope: ReadScope, reads: Mapping[str, str]) -> dict[str, str]:
    """A line for each recorded file that now has other content. An absent file is no change."""
    paths = {name: scope.path_of(name) for name, entry in reads.items() if entry != OWN_OUTPUT}
    of_caches = {name: paths.pop(name) for name in [*paths] if name.endswith((SAMPLES, INPUTS))}
    changes = {}
    for name, path in of_caches.items():
        if scope.counts_cache(path) and entry_now(path) not in (None, reads[name]):
            place = name.rpartition("/")[0]
            changes[name] = f"the cache {place}, which the source reads, changed"
    for (name, path), digest in zip(paths.items(), file_digests(paths.values()), strict=True):
        if digest not in (None, reads[name]) and scope.counts(os.path.normpath(path)):
            when = " while the cache was being built" if reads[name] == UNSTEADY else ""
            shown = name.removeprefix("./")
            changes[name] = f"the file {shown}, which the source reads, changed{when}"
    return changes
