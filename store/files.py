"""The few ways in which the store touches a file."""

import errno
import fcntl
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

# The umask applies on top. Nothing is ever world-writable, or the next process would distrust it.
FILE_MODE = 0o664
FOLDER_MODE = 0o775
FOR_GROUP = stat.S_ISGID | stat.S_IWGRP
"""What the store makes in a folder with these bits is opened to the group. See `access`."""

_SEAL_START = b'{"sha256":"'
_SEAL_MIDDLE = b'","body":'
_BODY_AT = len(_SEAL_START) + 64 + len(_SEAL_MIDDLE)

# A concurrent prune removes empty folders, and can do so between our mkdir and our rename.
_RENAME_ATTEMPTS = 5


class Damaged(Exception):
    """A stored file is missing, unreadable or not what was written. Callers treat it as a miss."""


def seal(value: Any) -> bytes:
    """JSON that carries its own checksum: `{"sha256":"<hash of BODY>","body":BODY}`."""
    body = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    return b"".join([_SEAL_START, sha256(body).hexdigest().encode(), _SEAL_MIDDLE, body, b"}"])


def unseal(data: bytes) -> Any:
    body = data[_BODY_AT:-1]
    head = _SEAL_START + sha256(body).hexdigest().encode() + _SEAL_MIDDLE
    if not (data.startswith(head) and data.endswith(b"}")):
        raise Damaged("it does not match its checksum")
    try:
        return json.loads(body.decode())
    except (ValueError, RecursionError) as error:
        raise Damaged(f"it is not JSON: {error}") from None


def read(path: str, limit: int) -> bytes:
    """Raises OSError, or Damaged past `limit`. A FIFO in a file's place does not block it."""
    return read_with_status(path, limit)[0]


def read_with_status(path: str, limit: int) -> tuple[bytes, os.stat_result]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if (size := status.st_size) > limit:
            raise Damaged(f"its {size:,} bytes are over the limit of {limit:,}")
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data, status
    finally:
        os.close(descriptor)


def is_for_group(folder: str) -> bool:
    """Whether what is made in the folder belongs to its group, which may write there."""
    return os.stat(folder).st_mode & FOR_GROUP == FOR_GROUP


def give_to_group(file: str | int) -> None:
    """Let the group do what the owner may, whatever the umask. Only the owner can."""
    with suppress(OSError):
        mode = os.stat(file).st_mode
        os.chmod(file, mode | (FOR_GROUP | 0o050 if stat.S_ISDIR(mode) else 0o060))


def make_folders(path: str, mode: int = FOLDER_MODE, *, inherit: bool = True) -> None:
    """Like `os.makedirs`, but with our mode on every level."""
    with suppress(FileExistsError):
        try:
            os.mkdir(path, mode)
        except FileNotFoundError:
            make_folders(os.path.dirname(path), inherit=inherit)
            os.mkdir(path, mode)
        if inherit and is_for_group(os.path.dirname(path)):
            give_to_group(path)


@contextmanager
def staged(
    folder: str, chunks: Iterable[bytes], *, durable: bool = True, inherit: bool = True
) -> Iterator[str]:
    """A complete private file in `folder`, removed on exit unless it was moved into place."""
    path = f"{folder}/{os.urandom(16).hex()}.tmp"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, FILE_MODE), "wb") as file:
            if inherit and is_for_group(folder):
                give_to_group(file.fileno())
            file.writelines(chunks)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield path
    finally:
        discard(path)


def write_atomically(
    path: str | os.PathLike[str],
    chunks: Iterable[bytes],
    staging: str = "",
    *,
    durable: bool = False,
) -> None:
    """Replace a file whole or not at all. A process that has the old one mapped is unharmed.

    Without `staging` it is a file outside the store, whose mode only the umask decides.
    """
    if not (in_store := bool(staging)):
        make_folders(staging := os.path.dirname(os.path.abspath(path)), inherit=False)
    with staged(staging, chunks, durable=durable, inherit=in_store) as complete:
        move_into_place(complete, os.path.abspath(path))


def move_into_place(source: str, destination: str) -> None:
    for attempts_left in reversed(range(_RENAME_ATTEMPTS)):
        try:
            make_folders(os.path.dirname(destination))
            os.replace(source, destination)
        except FileNotFoundError:
            if not attempts_left:
                raise
        else:
            return


def open_for_writing(path: str, *, create: bool = True) -> int:
    """A descriptor that appends, and that can take either kind of lock on NFS too."""
    flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        if not create:
            raise
    for_group = is_for_group(os.path.dirname(path))
    descriptor = os.open(path, flags | os.O_CREAT, FILE_MODE)
    if for_group:
        give_to_group(descriptor)
    return descriptor


def append(path: str, data: bytes) -> int:
    """Add to a file that many processes add to. Returns its new size."""
    descriptor = open_for_writing(path)
    try:
        if os.write(descriptor, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def length(path: str) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def set_length(path: str, length: int) -> None:
    """Never raises: pruning is how a full disk is mended, so it must work on one."""
    with suppress(OSError), open(open_for_writing(path), "ab", 0) as file:
        file.truncate(length)


def is_locked(path: str) -> bool:
    """Whether a live process holds an exclusive `flock` on the file."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough: a fork may have a copy.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def discard(path: str) -> None:
    """Remove a file whose survival would harm nothing."""
    with suppress(OSError):
        os.unlink(path)


def children(
    folder: str, name: re.Pattern[str], *, folders: bool = False
) -> list[os.DirEntry[str]]:
    """The files (or folders) in `folder` with names of ours. A link never counts as a folder."""
    try:
        with os.scandir(folder) as listing:
            return [
                child
                for child in listing
                if name.fullmatch(child.name) and child.is_dir(follow_symlinks=False) == folders
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []


def statuses(folder: str, name: re.Pattern[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Like `children`, with each file's path and status."""
    for child in children(folder, name):
        with suppress(FileNotFoundError):
            yield child.path, child.stat(follow_symlinks=False)


def chunks_of(path: str | os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 18):
            yield chunk
