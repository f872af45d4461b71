"""The seed of each iteration. Hosts that share an epoch must agree on it without a word."""

import itertools
import os
import secrets
import sys
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import _VariantDataset
from tensorflow.python.eager import context

from materialize.sampling.options import ReadOptions

_AGREED_SEED = 0
_early_seeds = itertools.count(_AGREED_SEED)


def choose_seed(options: ReadOptions) -> int | None:
    """The seed of a shuffled dataset. None if it must be drawn as the graph runs."""
    if options.shuffle_seed is not None:
        return options.shuffle_seed
    # Hosts that drew their own orders would overlap, and their global seeds may differ too.
    if options.hosts > 1 or _is_one_of_several_processes():
        return _AGREED_SEED
    if context.global_seed() is not None:
        return int(context.global_seed() % 2**63)
    if _keras_now_slices():
        return _AGREED_SEED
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


def keras_backend() -> str | None:
    keras = sys.modules.get("keras")
    return None if keras is None else str(keras.backend.backend())


def slices_batches(distribution: Any) -> bool:
    """Whether this Keras distribution gives each of several processes a slice of every batch."""
    is_multi_process = getattr(distribution, "_is_multi_process", False)
    return bool(is_multi_process and getattr(distribution, "_auto_shard_dataset", True))


def _keras_now_slices() -> bool:
    """PyTorch's processes do not count otherwise: each may be meant to draw its own order."""
    if keras_backend() != "torch":
        return False
    return slices_batches(sys.modules["keras"].distribution.distribution())


def _is_one_of_several_processes() -> bool:
    if "TF_CONFIG" in os.environ or context.context()._collective_leader:
        return True
    if getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)():
        return True
    # On a TPU pod, JAX finds its other processes with no call to jax.distributed.initialize.
    return _jax_has_started() and sys.modules["jax"].process_count() > 1


def _may_yet_join_jax_processes() -> bool:
    return keras_backend() == "jax" and not _jax_has_started()


def _jax_has_started() -> bool:
    """Asking JAX for its processes would start it, and a started JAX cannot join any others."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge.backends_are_initialized())
