"""Which GPUs there are and which one a worker sees, found without starting any framework."""

import functools
import os
import subprocess
from typing import Literal

from materialize.errors import UsageError

Devices = Literal["all"] | tuple[int, ...]

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# What `_VISIBLE` was before a parent hid the GPUs. A stream's builder starts workers in turn.
_HIDDEN, _UNSET = "MATERIALIZE_HIDDEN_GPUS", "unset"
_HIDDEN_PLATFORMS = "MATERIALIZE_HIDDEN_JAX_PLATFORMS"
# The trainer's accelerators are not a child's to take.
_NO_ACCELERATORS = {
    _VISIBLE: "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOAD_LIBRARY": "0",
}
# Otherwise TensorFlow or JAX takes all the memory of a GPU that workers may share.
_SHARING = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def environment_with(gpu: str | None) -> dict[str, str]:
    """For a child process that is to see this one of `visible_gpus()`, or none."""
    hidden = {
        _HIDDEN: os.environ.get(_VISIBLE, _UNSET),
        _HIDDEN_PLATFORMS: os.environ.get("JAX_PLATFORMS", ""),
    }
    environment = {**hidden, **os.environ, **_NO_ACCELERATORS}
    if gpu is None:
        return environment
    del environment[_HIDDEN]
    platforms = environment.pop(_HIDDEN_PLATFORMS)
    return {**_SHARING, **environment, _VISIBLE: gpu, "JAX_PLATFORMS": platforms}


def visible_gpus() -> list[str]:
    """As CUDA names them. A GPU's number is its place in this list."""
    installed = [str(number) for number in range(_count_installed(os.environ.get("PATH")))]
    allowed = os.environ.get(_HIDDEN, os.environ.get(_VISIBLE, _UNSET))
    if allowed == _UNSET or not installed:
        return installed
    visible = []
    # CUDA stops at the first entry that is no GPU.
    for name in map(str.strip, allowed.split(",")):
        if name not in installed and not name.startswith(("GPU-", "MIG-")):
            break
        visible.append(name)
    return visible


@functools.cache
def _count_installed(search_path: str | None) -> int:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())


def gpus_for(devices: Devices | None) -> tuple[str, ...]:
    """Raises unless each is there."""
    if devices is None:
        return ()
    visible = visible_gpus()
    if not visible:
        raise UsageError(
            f"devices={devices!r} needs a GPU, and this process sees none. Check `nvidia-smi -L` "
            f"and ${_VISIBLE}, or leave devices= out to build on the CPU."
        )
    if devices == "all":
        return tuple(visible)
    if max(devices) >= len(visible):
        raise UsageError(
            f"devices= names GPU {max(devices)}, and the GPUs that this process sees are numbered "
            f"{list(range(len(visible)))}. Pass some of those, or 'all'."
        )
    return tuple(visible[number] for number in devices)
