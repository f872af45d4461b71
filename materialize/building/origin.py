"""What a build notes for the cache's log, and says of the snapshot that it replaces."""

import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from materialize.building.planning.plan import Work
from materialize.building.planning.updates import list_inputs
from materialize.building.request import Request
from materialize.errors import warn
from materialize.storage.manifest import Manifest
from materialize.storage.records import Origin
from materialize.storage.stores import Store
from materialize.storage.table import item_at, items_before

_GIT_SECONDS = 5
# Libraries that are installed under another name. To look that up takes a second.
_DISTRIBUTIONS = {
    "cv2": [f"opencv{kind}-python{end}" for kind in ("", "-contrib") for end in ("", "-headless")],
    "PIL": ["pillow"],
    "skimage": ["scikit-image"],
    "sklearn": ["scikit-learn"],
    "openslide": ["openslide-python"],
}


def with_origin(request: Request, work: Work) -> Work:
    origin = Origin(
        commit=_commit(Path(request.scope.roots[0])),
        libraries=_versions(request.recipe.mentions),
        derived_from=request.derived_from,
    )
    _warn_of_other_versions(request.url, work, origin)
    return dataclasses.replace(work, draft=msgspec.structs.replace(work.draft, origin=origin))


def _commit(project: Path) -> str:
    if any((folder / ".git").exists() for folder in (project, *project.parents)):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(project), "rev-parse", "--verify", "HEAD"]
            return (
                subprocess.check_output(
                    command,
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=_GIT_SECONDS,
                )
                .decode()
                .strip()
            )
    return ""


def _versions(packages: Iterable[str]) -> dict[str, str]:
    names = sorted(set(packages) - sys.stdlib_module_names - {"materialize", "__main__", ""})
    versions = {name: _version(name) for name in names}
    return {name: version for name, version in versions.items() if version}


def _version(package: str) -> str:
    """Nothing is imported for this."""
    if package == "numpy":
        # It is often the only one, and the next import takes as long as a small build.
        return np.__version__
    import importlib.metadata

    for name in _DISTRIBUTIONS.get(package, (package,)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    # Not `getattr`, since some packages warn that the attribute is going away.
    stated = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return str(stated) if isinstance(stated, str) else ""


def _warn_of_other_versions(url: str, work: Work, origin: Origin) -> None:
    """Libraries count in the key by name alone."""
    kept = work.finished or work.unfinished
    before = kept.origin.libraries if kept else {}
    changes = [
        f"{name} {before[name]}, now {version}"
        for name, version in origin.libraries.items()
        if before.get(name, version) != version
    ]
    if changes:
        warn(
            f"The samples kept at {url} were made with other versions of the source's libraries "
            f"({'; '.join(changes)}), and new ones will be mixed with them. If that can change a "
            "sample, make them all again, with a new version= and on_stale='rebuild'."
        )


def warn_of_removed_bytes(store: Store, old: Manifest | None, new: Manifest) -> None:
    """An update writes only what is new, so a removal alone erases nothing."""
    if not old or not old.inputs or not new.inputs:
        return
    wanted = set(new.inputs.ids)
    if wanted.issuperset(old.inputs.ids):
        return
    present = store.sizes()
    lingering = {
        name: None
        for span in old.spans(store)
        if span.block.table in present
        for name in old.inputs.ids[item_at(span.block.first) : items_before(span.block.stop)]
        if name not in wanted
    }
    if lingering:
        warn(
            f"The bytes of removed {list_inputs(tuple(lingering))} are still in {store.url}, "
            f"though the cache no longer serves them. To erase them, run `materialize compact`."
        )
