"""Warns of choices that make reading slow, and of a resume that may not be what it seems."""

import os
import platform

import humanfriendly
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from materialize.errors import warn
from materialize.reading.arrays_files import memory_bytes
from materialize.reading.fields import ServedFields
from materialize.reading.take import served_bytes
from materialize.sampling.epochs import Epochs
from materialize.sampling.options import ReadOptions, start_within_a_step
from materialize.storage.block import Span

# glibc gives most buffers of this size fresh pages, and each of those faults.
LARGE_BATCH_BYTES = 16 << 20
_ALLOCATOR_SETTING = "TF_CPU_ALLOCATOR_USE_BFC"

_told: set[str] = set()


def advise_on_allocator(options: ReadOptions, fields: ServedFields) -> None:
    largest_field = max(served.field.decoded.row_bytes for served in fields.served)
    batch_bytes = largest_field * options.element_size
    if batch_bytes >= LARGE_BATCH_BYTES and _has_glibc_allocator():
        _tell_once(
            _ALLOCATOR_SETTING,
            f"Each batch takes {humanfriendly.format_size(batch_bytes)}, and the default allocator "
            "keeps getting that much anew from the system, which can halve the speed of reading. "
            f"Set {_ALLOCATOR_SETTING}=true in the environment before Python starts, so that "
            "TensorFlow reuses its memory. Set it to false to keep the default and silence this.",
        )


def advise_on_shuffle(
    options: ReadOptions, fields: ServedFields, spans: list[Span], count: int
) -> None:
    """For an exact shuffle that serves `count` of the samples of `spans`."""
    needed = served_bytes(fields, spans) * min(count, sum(span.rows for span in spans))
    memory = memory_bytes()
    if options.shuffle and not options.in_blocks and needed > memory:
        url = spans[0].store.url
        _tell_once(
            url,
            f"The samples served from {url} take {humanfriendly.format_size(needed)}, and this "
            f"machine has {humanfriendly.format_size(memory)} of memory. An exact shuffle will "
            'read the disk many times over in each epoch. Pass shuffle="blocks" to read it once.',
        )


def advise_on_start(epochs: Epochs, in_stretches: bool) -> None:
    """`in_stretches` says that each host serves one stretch of the epoch, not every nth place."""
    options = epochs.options
    if options.start % options.replicas:
        warn(start_within_a_step(options))
    if in_stretches and options.shard and epochs.skipped_elements:
        warn(
            f"start= resumes this epoch only if the stopped run also had {options.hosts} as its "
            'number of hosts, and the same batch_size. With shuffle="blocks" or from a bucket, '
            "each host serves its own stretch of the epoch, so another number would lose some "
            "samples and repeat others. To change the hosts, start at the beginning of an epoch: "
            f"here start={options.start - epochs.skipped_elements}."
        )


def _has_glibc_allocator() -> bool:
    """False too if the user has tuned it, or has made a choice about TensorFlow's."""
    is_chosen = _ALLOCATOR_SETTING in os.environ or "MALLOC_MMAP_MAX_" in os.environ
    is_replaced = "malloc" in os.environ.get("LD_PRELOAD", "")
    # Where oneDNN is on, as it is by default on newer processors, TensorFlow reuses its memory.
    if is_chosen or is_replaced or IsMklEnabled():
        return False
    return platform.libc_ver()[0] == "glibc"


def _tell_once(subject: str, message: str) -> None:
    if subject not in _told:
        _told.add(subject)
        warn(message)
