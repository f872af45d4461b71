"""Stops Keras from losing samples when it splits a dataset among several JAX or PyTorch processes.

Keras gives each process a slice of every batch. That is right only if all of them read the same
samples in the same order, and nothing tells a dataset that it is being sliced. So we wrap the one
constructor where Keras does it. The wrapper changes nothing: it only refuses, with the remedy.
"""

import functools
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from materialize.errors import UsageError
from materialize.reading.notes import Note, notes_within
from materialize.sampling.seeds import keras_backend, slices_batches


def guard_keras() -> None:
    if keras_backend() in ("jax", "torch"):
        _wrap_adapter()


@functools.cache
def _wrap_adapter() -> None:
    from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

    original = TFDatasetAdapter.__init__

    @functools.wraps(original)
    def checked(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        is_sliced = slices_batches(kwargs.get("distribution"))
        notes = notes_within(dataset) if is_sliced and isinstance(dataset, tf.data.Dataset) else []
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
    if keras_backend() == "jax":
        from jax.experimental import multihost_utils

        return list(multihost_utils.process_allgather(np.int32(own)).ravel())
    distributed = sys.modules["torch.distributed"]
    if not distributed.is_initialized():
        return [own]
    gathered = [own] * distributed.get_world_size()
    distributed.all_gather_object(gathered, own)
    return gathered
