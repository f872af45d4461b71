"""Keeps hosts that share an epoch in step, without a word between them.

They must agree on each iteration's seed, and nothing may split their samples a second time.
"""

import functools
import itertools
import os
import secrets
import sys
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import _VariantDataset
from tensorflow.python.eager import context

from materialize.errors import UsageError
from materialize.reading.frameworks import jax_has_joined, jax_has_started
from materialize.sampling.options import AGREED_SEED, ReadOptions

_early_seeds = itertools.count(AGREED_SEED)

_ATTRIBUTE = "_materialize_note"


def choose_seed(options: ReadOptions) -> int | None:
    """The seed of a shuffled dataset. None if it must be drawn as the graph runs."""
    if options.shuffle_seed is not None:
        return options.shuffle_seed
    # Hosts that drew their own orders would overlap, and their global seeds may differ too.
    if options.hosts > 1 or _is_one_of_several_processes():
        return AGREED_SEED
    if context.global_seed() is not None:
        return int(context.global_seed() % 2**63)
    if _keras_now_slices():
        return AGREED_SEED
    if tf.inside_function():
        # A constant would give every call of the function the same order.
        return None
    if _may_yet_join_jax_processes():
        # Until they join, hosts run the same lines, so they all count the same datasets.
        return next(_early_seeds)
    return secrets.randbits(62)


def iteration_seeds(seed: int | None) -> tf.data.Dataset:
    """Random int64s. Each iterator gets new ones, in a series that `seed` sets."""
    first = tf.random.uniform((), 0, 2**62, tf.int64) if seed is None else seed
    # Dataset.random would mix in the global seed, which may differ between hosts.
    variant = tf.raw_ops.RandomDatasetV2(
        seed=tf.convert_to_tensor(first, tf.int64),
        seed2=tf.constant(1, tf.int64),
        seed_generator=tf.raw_ops.DummySeedGenerator(),
        rerandomize_each_iteration=True,
        output_types=[tf.int64],
        output_shapes=[()],
    )
    return _VariantDataset(variant, tf.TensorSpec((), tf.int64))


def _keras_backend() -> str | None:
    keras = sys.modules.get("keras")
    return None if keras is None else str(keras.backend.backend())


def _slices_batches(distribution: Any) -> bool:
    """Whether this Keras distribution gives each of several processes a slice of every batch."""
    is_multi_process = getattr(distribution, "_is_multi_process", False)
    return bool(is_multi_process and getattr(distribution, "_auto_shard_dataset", True))


def _keras_now_slices() -> bool:
    """PyTorch's processes do not count otherwise: each may be meant to draw its own order."""
    if _keras_backend() != "torch":
        return False
    return _slices_batches(sys.modules["keras"].distribution.distribution())


def _is_one_of_several_processes() -> bool:
    if "TF_CONFIG" in os.environ or context.context()._collective_leader:
        return True
    if jax_has_joined():
        return True
    # On a TPU pod, JAX finds its other processes with no call to jax.distributed.initialize.
    return jax_has_started() and sys.modules["jax"].process_count() > 1


def _may_yet_join_jax_processes() -> bool:
    return _keras_backend() == "jax" and not jax_has_started()


class Note(NamedTuple):
    """What a served dataset says of itself, since no stage of its graph shows it."""

    is_batched: bool
    # How many hosts `shard=` splits it among.
    hosts: int
    # None if it is drawn as the graph runs.
    seed: int | None


def attach_note(dataset: Any, note: Note) -> None:
    setattr(dataset, _ATTRIBUTE, note)


def note_of(stage: Any) -> Note | None:
    """None unless this package made the stage."""
    note: Note | None = vars(stage).get(_ATTRIBUTE)
    return note


def _notes_within(dataset: Any) -> list[Note]:
    """The notes of all the served datasets that feed a pipeline."""
    notes, seen, waiting = [], set(), [dataset]
    while waiting:
        stage = waiting.pop()
        if id(stage) in seen:
            continue
        seen.add(id(stage))
        if note := note_of(stage):
            notes.append(note)
        else:
            waiting += stage._inputs()
    return notes


def guard_keras() -> None:
    """Stops Keras from losing samples when it splits a dataset among JAX or PyTorch processes.

    Keras gives each process a slice of every batch. That is right only if all of them read the
    same samples in the same order, and nothing tells a dataset that it is being sliced. So we wrap
    the one constructor where Keras does it. The wrapper only refuses, with the remedy.
    """
    if _keras_backend() in ("jax", "torch"):
        _wrap_adapter()


@functools.cache
def _wrap_adapter() -> None:
    from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

    original = TFDatasetAdapter.__init__

    @functools.wraps(original)
    def checked(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        is_sliced = _slices_batches(kwargs.get("distribution"))
        notes = _notes_within(dataset) if is_sliced and isinstance(dataset, tf.data.Dataset) else []
        if notes:
            _refuse_two_splits(notes)
            _refuse_different_orders(notes)
        try:
            original(self, dataset, *args, **kwargs)
        except ValueError as error:
            if notes and "batch size of the input dataset is unknown" in str(error):
                raise UsageError(
                    "To split batches among processes, Keras needs them all of one size. Pass "
                    "batch_size= with drop_remainder=True to train, or with pad_batches=True to "
                    "evaluate every sample."
                ) from error
            raise

    TFDatasetAdapter.__init__ = checked


def _refuse_two_splits(notes: list[Note]) -> None:
    if any(note.hosts > 1 for note in notes):
        raise UsageError(
            "shard= has given this host its part of the samples, and Keras would split that part "
            "again and drop the rest. Pass auto_shard_dataset=False to "
            "keras.distribution.DataParallel or ModelParallel, or leave shard= out."
        )


def _refuse_different_orders(notes: list[Note]) -> None:
    own = hash(tuple(note.seed or 0 for note in notes)) % 2**31
    if any(other != own for other in _of_all_hosts(own)):
        raise UsageError(
            "The hosts shuffle with different seeds, so the slices that Keras gives them would "
            "overlap. Pass the same shuffle_seed= on every host."
        )


def _of_all_hosts(own: int) -> list[int]:
    if _keras_backend() == "jax":
        from jax.experimental import multihost_utils

        return list(multihost_utils.process_allgather(np.int32(own)).ravel())
    distributed = sys.modules["torch.distributed"]
    if not distributed.is_initialized():
        return [own]
    gathered = [own] * distributed.get_world_size()
    distributed.all_gather_object(gathered, own)
    return gathered
