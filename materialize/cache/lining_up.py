"""Tells whether a cache that `with_fields` is to add was made from the samples that it joins."""

from collections.abc import Iterator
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
    if problem := _problem(ours, theirs):
        raise UsageError(
            f"The cache for field {name!r}, at {theirs.view.parts[0].store.url}, does not line up "
            f"with this one: {problem}. Build the later stage again from these samples, or add "
            "the field before you select."
        )


def _problem(ours: AllFields, theirs: AllFields) -> str:
    if theirs.view.count != ours.view.count:
        return f"it has {counted(theirs.view.count, 'sample')}, and this has {ours.view.count:,}"
    for fields in (ours, theirs):
        fields.readers[0].reopen()
    if ours.view.has_given_ids and theirs.view.has_given_ids:
        ids, their_ids = ours.input_ids().astype(object), theirs.input_ids().astype(object)
        for at in np.flatnonzero(ids != their_ids)[:1]:
            return f"its sample {at} is of input {their_ids[at]!r}, and not of {ids[at]!r}"
    for stage in _stages_in(theirs.view, beside=ours):
        if other := stage.other_samples():
            return f"it was derived from {other}"
    for stage in _stages_in(ours.view, beside=theirs):
        if stage.upstream.is_batched and (other := stage.other_samples()):
            return f"this one was derived from {other}"
    return ""


def _stages_in(view: View, beside: AllFields) -> Iterator["_Stage"]:
    """Each cache of a `concat` is compared with the samples that it stands beside."""
    for indices, part in view.by_part():
        upstream = Upstream.of(part.parts[0].manifest)
        if upstream and part.has_inputs:
            yield _Stage(part, upstream, beside.select(indices))


class _Stage:
    """A view of one derived cache, and the samples that are to be beside its own, one by one.

    The cache has a digest of what each input was made from, so only whole inputs can be compared.
    """

    def __init__(self, view: View, upstream: Upstream, base: AllFields) -> None:
        (self._cache,) = view.parts
        self.upstream, self._base, self._positions = upstream, base, view.positions()
        self._ids = input_ids(self._cache).astype(object)
        self._firsts, self._sizes = _runs(self._ids)[:, self._positions]
        # All the samples of the base's caches, whatever was selected.
        self._stored = View(base.view.parts)

    def other_samples(self) -> str:
        """Says which, if the base is known not to be what the stage was made from."""
        _, distinct = np.unique(self._positions, return_index=True)
        held = np.bincount(self._firsts[distinct], minlength=len(self._ids))
        is_whole = held[self._firsts] == self._sizes
        indices = distinct[is_whole[distinct]]
        if self._may_end_inside_an_input(indices):
            indices = indices[self._firsts[indices] != self._firsts[indices[-1]]]
        in_whole = self._changed(self._base.select(indices), self._positions[indices])
        return in_whole or self._changed_in_part(np.flatnonzero(~is_whole))

    def _may_end_inside_an_input(self, indices: Indices) -> bool:
        """A stage that was built with `n` may lack the rest of its last input."""
        last = self._cache.count - 1
        has_last = len(indices) and self._positions[indices[-1]] == last
        if not has_last or self._cache.count == self._cache.manifest.total:
            return False
        following = int(self._base.view.positions()[indices[-1]]) + 1
        if following == self._stored.count:
            return any(part.count < part.manifest.count for part in self._stored.parts)
        if not self._stored.has_inputs:
            return True
        ids = self._stored.per_sample(input_ids)
        return bool(ids[following] == ids[following - 1])

    def _changed_in_part(self, indices: Indices) -> str:
        """For inputs that were selected in part. The base's own cache may have the rest."""
        if not len(indices):
            return ""
        firsts, sizes = self._firsts[indices], self._sizes[indices]
        positions = self._base.view.positions()[indices]
        # Where each sample's input would begin among the stored ones.
        starts = positions - (self._positions[indices] - firsts)
        if self._stored.has_inputs:
            stored_starts, stored_sizes = _runs(self._stored.per_sample(input_ids))[:, positions]
            # An input of another size may have been derived from a selection of its samples.
            is_comparable = stored_sizes == sizes
        else:
            _, first_of, inputs = np.unique(firsts, return_index=True, return_inverse=True)
            stored_starts = starts[first_of[inputs]]
            is_within = (stored_starts >= 0) & (stored_starts + sizes <= self._stored.count)
            is_last = firsts + sizes == self._cache.count
            is_cut = is_last & (self._cache.count != self._cache.manifest.total)
            is_comparable = is_within & ~is_cut & (not self.upstream.is_selection)
        for at in np.flatnonzero(is_comparable & (starts != stored_starts))[:1]:
            return f"another sample of input {self._ids[firsts[at]]!r} than sample {indices[at]}"
        shifts = np.zeros(len(self._ids), np.int64)
        shifts[firsts[is_comparable]] = (starts - firsts)[is_comparable]
        all_firsts = _runs(self._ids)[0]
        wanted = np.flatnonzero(np.isin(all_firsts, firsts[is_comparable]))
        stored = self._stored.select(wanted + shifts[all_firsts[wanted]])
        return self._changed(AllFields({(): OnDisk(ViewReader(stored))}), wanted)

    def _changed(self, base: AllFields, positions: Indices) -> str:
        """`base` has what the stage's samples at `positions` stand for: whole inputs, in order."""
        inputs, paths = self._cache.manifest.inputs, base.schema.tree.paths()
        if not (inputs and len(positions) and set(self.upstream.paths) <= set(paths)):
            return ""
        ids = self._ids[positions]
        stops = np.append(np.flatnonzero(ids[1:] != ids[:-1]) + 1, len(ids))
        digests = input_digests(base.hashes([*map(paths.index, self.upstream.paths)]), stops)
        now = dict(zip(ids[stops - 1], digests, strict=True))
        then = dict(zip(inputs.ids, inputs.files, strict=True))
        changed = [name for name in now if then[name] != now[name]]
        # It may also come from a later stage, whose fields have the same names.
        sources = {part.manifest.source for part in self._stored.parts}
        if changed and (self.upstream.source in sources or len(changed) < len(now)):
            return f"other samples of input {changed[0]!r}"
        return ""


def _runs(ids: NDArray[Any]) -> Indices:
    """Two rows: where each sample's run of equal ids begins, and how long it is."""
    firsts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
    sizes = np.diff(firsts, append=len(ids))
    return np.repeat([firsts, sizes], sizes, axis=1)
