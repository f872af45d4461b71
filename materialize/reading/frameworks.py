"""What a loader knows of PyTorch and JAX: their arrays, their devices, and their processes.

It imports neither unless it is asked for that one's arrays.
"""

import itertools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from materialize.errors import UsageError


def jax_has_started() -> bool:
    """Asking JAX for its processes would start it, and a started JAX cannot join any others."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bool(bridge.backends_are_initialized())


def jax_has_joined() -> bool:
    return bool(getattr(sys.modules.get("jax.distributed"), "is_initialized", bool)())


def own_shard(to: str) -> tuple[int, int]:
    """This process's index, and the number of processes."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if to == "jax" or jax_has_joined() or jax_has_started():
        import jax

        return jax.process_index(), jax.process_count()
    return 0, 1


def finish_lightnings_resume() -> None:
    """Has Lightning, if it is the caller, load the states that it still holds for its loaders.

    It forgets them if the model has asked for `estimated_stepping_batches`, as for a schedule. It
    would then finish the epoch with that epoch's first batches.
    """
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 4):
        getattr(frame.f_locals.get("self"), "_load_combined_loader_states", lambda: None)()


def mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """Applies it to each field of a batch."""
    if isinstance(batch, dict):
        return {key: mapped(function, part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        parts = [mapped(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else tuple(parts)
    return function(batch)


class NumPyArrays:
    """One of the threads calls `sent`, and then the caller's own thread calls `received`."""

    def __init__(self, device: Any) -> None:
        if device is not None:
            raise UsageError('NumPy has no devices. With device=, pass to="torch" or to="jax".')

    def sent(self, batch: Any) -> Any:
        return batch

    def received(self, batch: Any) -> Any:
        return batch

    def drawn_seed(self) -> int:
        """From the global generator, so that a seeded program repeats itself."""
        return int(np.random.randint(2**62, dtype=np.int64))


def _converted(convert: Callable[[NDArray[Any]], Any], values: Any) -> Any:
    """Text comes as a list, and so does a field whose shape varies."""
    if isinstance(values, str | bytes):
        return values
    if values.dtype == object:
        return [_converted(convert, value) for value in values]
    return convert(np.asarray(values))


class TorchTensors(NumPyArrays):
    def __init__(self, device: Any) -> None:
        import torch

        self._torch, self._stream = torch, None
        try:
            # This gives "cuda" the caller's GPU. Another thread would take the first.
            self._device = torch.empty(0, device="cpu" if device is None else device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(f"PyTorch cannot use device={device!r}: {error}") from None
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(self._device)

    def sent(self, batch: Any) -> Any:
        if self._stream is None:
            return mapped(lambda values: _converted(self._tensor, values), batch)
        # On a stream of its own, the copy does not wait for the model's work.
        with self._torch.cuda.stream(self._stream):
            batch = mapped(lambda values: _converted(self._tensor, values), batch)
        self._stream.synchronize()
        return batch

    def _tensor(self, array: NDArray[Any]) -> Any:
        if array.dtype.kind == "V":
            tensor = self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        else:
            tensor = self._torch.from_numpy(array)
        if self._stream is not None:
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor if self._device.type == "cpu" else tensor.to(self._device)

    def received(self, batch: Any) -> Any:
        if self._stream is not None:
            mapped(self._mark_as_used, batch)
        return batch

    def _mark_as_used(self, values: Any) -> None:
        """Or its memory could go to a later batch while the model's work on it is still queued."""
        if isinstance(values, list):
            for value in values:
                self._mark_as_used(value)
        elif self._torch.is_tensor(values):
            values.record_stream(self._torch.cuda.current_stream(self._device))

    def drawn_seed(self) -> int:
        return int(self._torch.randint(2**62, (), device="cpu"))


class JaxArrays(NumPyArrays):
    def __init__(self, device: Any) -> None:
        import jax

        if device is not None and not isinstance(device, jax.Device | jax.sharding.Sharding):
            raise UsageError(
                f'With to="jax", device must be one of jax.devices() or a Sharding, got {device!r}.'
            )
        self._jax, self._device = jax, device

    def sent(self, batch: Any) -> Any:
        return mapped(lambda values: _converted(self._array, values), batch)

    def _array(self, array: NDArray[Any]) -> Any:
        dtype = self._jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype and dtype.kind in "iu" and (array.astype(dtype) != array).any():
            raise UsageError(
                f"A field holds {array[array.astype(dtype) != array][0]}, which JAX would silently "
                f"cut to {dtype}. Leave it out with fields=, or set JAX_ENABLE_X64=1."
            )
        if isinstance(self._device, self._jax.sharding.Sharding):
            return self._jax.make_array_from_process_local_data(self._device, array)
        return self._jax.device_put(array, self._device)


FRAMEWORKS = {"numpy": NumPyArrays, "torch": TorchTensors, "jax": JaxArrays}
