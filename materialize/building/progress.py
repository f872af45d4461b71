"""Shows how a build is going, and warns of what the user could still change."""

import math
import shutil
import sys
import time
from pathlib import Path

import humanfriendly

from materialize.errors import warn

_LOG_SECONDS = 30
_LONG_BUILD_SECONDS = 60
_SETTLING_SECONDS = 2
_QUIET_SECONDS, _SLOW_START_SECONDS = 60, 600
# A silence is long once it is this many times the longest before it.
_SILENCE_FACTOR = 10
_MANY_EMPTY_ITEMS = 10_000


class Progress:
    """A bar in a terminal or notebook, or a plain line now and then in a log."""

    def __init__(self, label: str, start: int, total: int | None, shown: bool | None) -> None:
        from tqdm import tqdm

        interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._logs = shown is None and not interactive
        self._bar = tqdm(
            desc=label,
            initial=start,
            total=total,
            unit=" samples",
            smoothing=0.05,
            disable=shown is False or self._logs,
        )
        self._label, self._start, self._total, self._count = label, start, total, start
        self._origins = ""
        self._started = self._logged = time.monotonic()

    def show(self, count: int) -> None:
        self._count = min(count, self._total or count)
        self._bar.update(self._count - self._bar.n)
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._log()

    def show_origins(self, made: int, kept: int) -> None:
        """Without this, an update's count would read as if all of it had been made again."""
        if kept:
            self._origins = f"{made:,} made, {kept:,} kept"
            self._bar.set_postfix_str(self._origins, refresh=False)

    def close(self) -> None:
        self._bar.close()
        self._log()

    def _log(self) -> None:
        self._logged = time.monotonic()
        if self._logs:
            elapsed = self._logged - self._started
            line = self._bar.format_meter(
                self._count,
                self._total,
                elapsed,
                0,
                self._label,
                unit=" samples",
                postfix=self._origins,
                initial=self._start,
            )
            print(line, file=sys.stderr, flush=True)


class Advice:
    def __init__(
        self, folder: Path, samples_wanted: int | None, idle_cores: int, is_live: bool
    ) -> None:
        self._folder, self._idle_cores = folder, idle_cores
        self.samples_wanted = samples_wanted
        self._disk_checked = False
        self._warns_of_silence, self._warns_of_no_samples = is_live, True
        self._last_output = time.monotonic()
        self._longest_silence: float | None = None
        self._first: tuple[float, int] | None = None

    def check_disk(self, bytes_to_come: float) -> None:
        if not self._disk_checked:
            self._disk_checked = True
            free = shutil.disk_usage(self._folder).free
            if bytes_to_come > free:
                warn(
                    f"This build needs about {humanfriendly.format_size(int(bytes_to_come))} more, "
                    f"and the disk of {self._folder} has {humanfriendly.format_size(free)} free. "
                    "Free some space, lower n, use another path, or store fields smaller, as with "
                    "codecs={'image': 'jpeg:90'}. If the disk fills, finished samples are kept."
                )

    def check_output(self, has_new_samples: bool, samples: int, items: int) -> None:
        silence = time.monotonic() - self._last_output
        if has_new_samples:
            self._longest_silence = max(self._longest_silence or 0, silence)
            self._last_output = time.monotonic()
        elif self._warns_of_silence and silence > self._tolerated_silence():
            self._warns_of_silence = False
            warn(
                f"The source of {self._folder} has given no sample for {_roughly(silence)}, so "
                "training goes on with the samples that there are. If it hangs, pass "
                "sample_timeout= and skip_errors= to get past the item."
            )
        if self._warns_of_no_samples and not samples and items >= _MANY_EMPTY_ITEMS:
            self._warns_of_no_samples = False
            warn(
                f"The source has given no sample for {items:,} items. "
                "Check that its function returns or yields one."
            )

    def _tolerated_silence(self) -> float:
        if self._longest_silence is None:
            return _SLOW_START_SECONDS
        return max(_QUIET_SECONDS, _SILENCE_FACTOR * self._longest_silence)

    def check_pace(self, count: int, target: int) -> None:
        # Timing starts at the first samples, to leave out set-up and replay.
        self._first = self._first or (time.monotonic(), count)
        elapsed, made = time.monotonic() - self._first[0], count - self._first[1]
        if self._idle_cores and made and elapsed > _SETTLING_SECONDS:
            left = (target - count) * elapsed / made
            cores = self._idle_cores + 1
            if left > _LONG_BUILD_SECONDS:
                self._idle_cores = 0
                warn(
                    f"This ordered source runs on one core and needs about {_roughly(left)} more. "
                    "If its samples are independent random draws, independent=True would take "
                    f"about {_roughly(left / cores)} on {cores} cores, and resume without replay. "
                    "So would for_each(inputs, fn), if it goes through files or slides."
                )


def _roughly(seconds: float) -> str:
    return str(humanfriendly.format_timespan(math.ceil(seconds), max_units=2))
