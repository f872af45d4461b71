"""Tells whether a cache that `with_fields` is to add was made from the samples that it joins."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.cache.added import AllFields, OnDisk
from materialize.cache.stored import input_ids
from materialize.cache.view import View, ViewReader
from materialize.errors import UsageError
from materialize.sampling.indices import Indices
from materialize.storage.snapshots import Upstream, input_digests
from materialize.text import counted


def check_lines_up(name: str, ours: AllFields, theirs: AllFields) -> None:
    """Raises if the cache that is to be the field `name` is known to be of other samples."""
    if theirs.view.count != ours.view.count:
        problem = f"it has {counted(theirs.view.count, 'sample')}, and this has {ours.view.count:,}"
    else:
        problem = _of_other_inputs(ours, theirs) or _with_a_stale_part(ours, theirs)
    if problem:
        raise UsageError(
            f"The cache for field {name!r}, at {theirs.view.parts[0].store.url}, does not line up "
            f"with this one: {problem}. Build it again from these samples, or add it before you "
            "select."
        )


def _of_other_inputs(ours: AllFields, theirs: AllFields) -> str:
    if ours.view.has_inputs and theirs.view.has_inputs:
        ids, their_ids = ours.input_ids().astype(object), theirs.input_ids().astype(object)
        for at in np.flatnonzero(ids != their_ids)[:1]:
            return f"its sample {at} is of input {their_ids[at]!r}, and not of {ids[at]!r}"
    return ""


def _with_a_stale_part(ours: AllFields, theirs: AllFields) -> str:
    """Each cache of a `concat` is compared with the samples that it stands beside."""
    theirs.readers[0].reopen()
    for indices, part in theirs.view.by_part():
        beside = ours if len(indices) == ours.view.count else ours.select(indices)
        if problem := _derived_from_others(beside, part):
            return problem
    return ""


def _derived_from_others(ours: AllFields, other: View) -> str:
    """A problem, if `derive` made the other cache from an earlier state of our samples."""
    upstream = Upstream.of(other.parts[0].manifest)
    if not (upstream and other.has_inputs and {*upstream.paths} <= {*ours.schema.tree.paths()}):
        return ""
    ids = other.per_sample(input_ids).astype(object)
    if other.selected is not None:
        return _selected_from_others(ours.view, other, upstream, ids)
    return _changed_input(ours, other, upstream, ids)


def _changed_input(ours: AllFields, other: View, upstream: Upstream, ids: NDArray[Any]) -> str:
    """`ours` has whole inputs of the other cache, and `ids` tells each sample's."""
    manifest, paths = other.parts[0].manifest, ours.schema.tree.paths()
    if not set(upstream.paths) <= set(paths):
        return ""
    assert manifest.inputs
    stops = np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids))
    digests = input_digests(ours.hashes([*map(paths.index, upstream.paths)]), stops)
    now = dict(zip(ids[stops - 1], digests, strict=True))
    if other.stored_count != manifest.total and not ours.view.is_whole:
        # Both may end in the middle of the last input.
        now.popitem()
    then = dict(zip(manifest.inputs.ids, manifest.inputs.files, strict=True))
    changed = [name for name in now if then[name] != now[name]]
    # It may also come from a later stage, whose fields have the same names.
    has_our_source = any(upstream.source == part.manifest.source for part in ours.view.parts)
    if changed and (has_our_source or len(changed) < len(now)):
        return f"it was derived from other samples of input {changed[0]!r}"
    return ""


def _selected_from_others(view: View, other: View, upstream: Upstream, ids: NDArray[Any]) -> str:
    """The same for a selection of that cache, by the whole inputs that both were taken from."""
    whole, theirs = View(view.parts), View(other.parts)
    their_ids = theirs.per_sample(input_ids).astype(object)
    if whole.has_inputs:
        whole_ids = whole.per_sample(input_ids).astype(object)
    elif whole.count == theirs.count:
        # `derive` has made inputs of its samples.
        whole_ids = their_ids
    else:
        return ""
    firsts, sizes = _runs(whole_ids)[:, view.positions()]
    their_firsts, their_sizes = _runs(their_ids)[:, other.positions()]
    # An input of another size may have been derived from a selection of its samples.
    is_comparable = sizes == their_sizes
    is_shifted = view.positions() - firsts != other.positions() - their_firsts
    is_of_another = whole_ids[view.positions()] != ids
    for at in np.flatnonzero(is_of_another | (is_comparable & is_shifted))[:1]:
        return f"its sample {at} was derived from another sample of input {ids[at]!r}"
    wanted = np.flatnonzero(np.isin(_runs(whole_ids)[0], firsts[is_comparable]))
    if not len(wanted):
        return ""
    ours = AllFields({(): OnDisk(ViewReader(whole.select(wanted)))})
    return _changed_input(ours, theirs, upstream, whole_ids[wanted])


def _runs(ids: NDArray[Any]) -> Indices:
    """Two rows: where each sample's run of equal ids begins, and how long it is."""
    firsts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    sizes = np.diff(firsts, append=len(ids))
    return np.repeat([firsts, sizes], sizes, axis=1)
