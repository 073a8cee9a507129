"""When a disk counts as nearly full, and the wording of the warning."""

from collections.abc import Sequence
from typing import NamedTuple

from nodectl.core import text

_RECOVERY = 0.98
"""A full disk must fall to this share of the limit, so that one at the limit does not flap."""
_TITLES = {
    "state": "the state folder",
    "shm": "/dev/shm",
    "temp": "Ray's temp folder",
    "spill": "Ray's spill folder",
    "plasma": "Ray's plasma folder",
    "tables": "the cluster's tables",
}


class Space(NamedTuple):
    """The usage of one file system. `free` is what is available to users other than root."""

    device: int
    used: int
    free: int
    used_inodes: int
    free_inodes: int

    @property
    def byte_share(self) -> float:
        """The used share, as `df` counts it. It is 0 if the file system reports no sizes."""
        return self.used / (self.used + self.free or 1)

    @property
    def inode_share(self) -> float:
        return self.used_inodes / (self.used_inodes + self.free_inodes or 1)

    @property
    def share(self) -> float:
        return max(self.byte_share, self.inode_share)

    @property
    def lacks_inodes(self) -> bool:
        return self.inode_share > self.byte_share


class User(NamedTuple):
    amount: int
    """Bytes, or inodes if the disk is shorter of inodes than of bytes."""
    path: str
    holder: str = ""
    """For a deleted file, the oldest process that has it open."""


class Survey(NamedTuple):
    """The total size of some folders, and the largest files or folders in them."""

    total: int
    largest: Sequence[User]
    complete: bool = True


def is_full(space: Space, limit: float, was_full: bool) -> bool:
    return space.share >= (limit * _RECOVERY if was_full else limit)


def title(folders: Sequence[str]) -> str:
    """Name a disk by the folders on it, such as "temp" or "spill.1"."""
    *first, last = dict.fromkeys(_TITLES[name.partition(".")[0]] for name in folders)
    return f"the disk of {' and '.join(filter(None, [', '.join(first), last]))}"


def complaint(folders: Sequence[str], space: Space, found: Survey) -> str:
    def amount(count: int) -> str:
        return text.counted(count, "inode") if space.lacks_inodes else text.size(count)

    def name(user: User) -> str:
        deleted = user.holder and f", deleted but open in {user.holder}"
        return f"{user.path} ({amount(user.amount)}{deleted})"

    used, free = space[3:] if space.lacks_inodes else space[1:3]
    words = [f"{title(folders)} is {space.share:.0%} full, with {amount(free)} free"]
    if found.largest:
        named = ", ".join(map(name, found.largest))
        words.append(f"largest{'' if found.complete else ' of those counted in time'}: {named}")
    if found.complete and found.total < 0.9 * used:
        words.append(f"{amount(used - found.total)} is outside the node's folders")
    return text.printable("; ".join(words))
