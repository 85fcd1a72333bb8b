"""Checks that no other user can modify the cache, whose contents are executed."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path


def is_private(status: os.stat_result) -> bool:
    """Return whether the file or directory with `status` belongs to this user, and only this user can write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_user_private_group(group_id: int) -> bool:
    """Return whether `group_id` is this user's own group, as on systems whose default umask is 002."""
    with suppress(KeyError):
        user = pwd.getpwuid(os.geteuid())
        group = grp.getgrgid(group_id)
        return group_id == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return False


def is_private_directory(directory: Path) -> bool:
    """Return whether `directory` is private, and no other user can replace it within its parent."""
    with suppress(OSError):
        parent = directory.parent.stat()
        is_group_writable = parent.st_mode & stat.S_IWGRP and not _is_user_private_group(parent.st_gid)
        is_replaceable = (is_group_writable or parent.st_mode & stat.S_IWOTH) and not parent.st_mode & stat.S_ISVTX
        return is_private(directory.stat()) and parent.st_uid in (0, os.geteuid()) and not is_replaceable
    return False
