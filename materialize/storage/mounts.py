"""Tells what kind of file system a folder is on."""

import re
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mounts")
# Not `fuseblk`, which is a disk of this machine.
_FUSE = r"fuse(\..*)?"
_SHARED = re.compile(
    rf"nfs4?|cifs|smb3|lustre|gpfs|beegfs|ceph|wekafs|panfs|gfs2|ocfs2|afs|9p|virtiofs|{_FUSE}"
)
_STACKED = re.compile(rf"overlay|aufs|fuseblk|{_FUSE}")


def is_on_shared_storage(folder: Path) -> bool:
    """Whether other hosts can change the folder."""
    return bool(_SHARED.fullmatch(_kind_of_mount(folder)))


def is_on_stacked_storage(folder: Path) -> bool:
    """Whether a mapping there may be of another file, in a file system underneath."""
    return bool(_STACKED.fullmatch(_kind_of_mount(folder)))


def _kind_of_mount(folder: Path) -> str:
    """Empty on a system that has no table of mounts, such as macOS."""
    if not MOUNT_TABLE.exists():
        return ""
    folder = folder.resolve()
    kind, depth = "", 0
    for line in MOUNT_TABLE.read_text(errors="surrogateescape").split("\n")[:-1]:
        _, escaped, mount_kind, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped))
        # The deepest mount counts, and of two at one place, the later.
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            kind, depth = mount_kind, len(point.parts)
    return kind
