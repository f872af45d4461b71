"""Lets Keras's `fit`, `evaluate` and `predict` take a loader, without our importing Keras.

Keras takes no plain iterable, and splits each kind of dataset that it knows among the processes.
Only a `DataAdapter`, its own wrapper for those, does it use as it is. So a loader is one.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

_ADAPTERS = "keras.src.trainers.data_adapters"


@functools.cache
def _as_adapter(kind: type, adapter: type) -> type:
    return type(kind.__name__, (kind, adapter), {})


def _restored(kind: type) -> Any:
    return object.__new__(kind)


class KerasInput:
    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def _examples(self) -> list[Any]:
        """NumPy batches that show which dimensions vary. Reading them uses up no epoch."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this. Keras may be imported only after the loader is made."""
        adapters = sys.modules.get(_ADAPTERS)
        own: type = type(self)
        return _as_adapter(own, adapters.data_adapter.DataAdapter) if adapters else own

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return _restored, (type(self),), vars(self)

    @property
    def _helpers(self) -> Any:
        return sys.modules[_ADAPTERS].data_adapter_utils

    @property
    def num_batches(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def get_numpy_iterator(self) -> Any:
        return self._helpers.get_numpy_iterator(self)

    get_native_iterator = get_numpy_iterator

    def get_torch_dataloader(self) -> Any:
        return self._helpers.get_torch_dataloader(self)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        import jax.numpy

        batches = self._helpers.get_jax_iterator(self)
        if super_batch:
            return self._helpers.super_batch_iterator(batches, super_batch, jax.numpy.stack)
        return batches

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        spec = self._helpers.get_tensor_spec(self._examples())
        return tf.data.Dataset.from_generator(self.get_numpy_iterator, output_signature=spec)

    def on_epoch_begin(self) -> None:
        """Each iteration is a new epoch as it is."""

    on_epoch_end = on_epoch_begin
