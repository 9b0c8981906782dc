"""File operations: atomic writes, digests, locks, and removal that follows no link and enters no mount."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any, Iterator

from .findings import Refusal, refuse

BLOCK = 1 << 20
_AT_CWD, _EXCHANGE = -100, 2  # of renameat2(2)


def write_atomically(path: Path, data: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.parent / f".{path.name}.{os.urandom(4).hex()}"  # tempfile costs an idle agent 1.5 MB
    handle = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(handle, "wb") as stream:
            stream.write(data.encode() if isinstance(data, str) else data)
            stream.flush()
            os.fchmod(handle, mode)
            os.fsync(handle)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def write_json(path: Path, value: Any, mode: int = 0o644) -> None:
    write_atomically(path, json.dumps(value, indent=1, sort_keys=True) + "\n", mode)


def read_json(path: Path) -> Any:
    """The file's value, or None where it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None


def _sha256(data: bytes = b"") -> Any:
    import hashlib  # late: OpenSSL takes 4 MB, and an idle agent hashes nothing

    return hashlib.sha256(data)


def digest(value: Any) -> str:
    """A short stable name for a JSON value."""
    return str(_sha256(canonical(value).encode()).hexdigest())[:16]


def sha256_file(path: Path) -> str:
    hasher = _sha256()
    with path.open("rb") as stream:
        for block in iter(lambda: stream.read(BLOCK), b""):
            hasher.update(block)
    return str(hasher.hexdigest())


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def modified_at(path: Path) -> float:
    """0 where there is no such file."""
    try:
        return path.stat().st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return 0


def nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))


def free_bytes(path: Path) -> int:
    disk = os.statvfs(nearest_existing(path))
    return disk.f_bavail * disk.f_frsize


def remove(path: Path) -> bool:
    """Remove a file or a tree, read-only parts included. No link is followed, and no mount is entered.

    Returns False where a mount point has stayed, with the folders that lead to it.
    """
    try:
        return _remove(os.fspath(path), None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _remove(name: str, parent: int | None) -> bool:
    """unlink and rmdir answer EBUSY for any mount point, a bind mount too, and ask the mount nothing."""
    try:
        os.unlink(name, dir_fd=parent)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        if error.errno not in (errno.EISDIR, errno.EPERM, errno.EBUSY):  # macOS says EPERM of a folder
            raise
        try:
            return error.errno != errno.EBUSY and _remove_folder(name, parent)
        except NotADirectoryError:
            raise error from None
    return True


def _remove_folder(name: str, parent: int | None) -> bool:
    with contextlib.suppress(FileNotFoundError):  # another host that shares it may be quicker
        try:
            os.rmdir(name, dir_fd=parent)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY):
                raise
            if error.errno == errno.EBUSY or not _empty(name, parent):
                return False
            os.rmdir(name, dir_fd=parent)
    return True


def _empty(name: str, parent: int | None) -> bool:
    if not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent):
        os.chmod(name, 0o700, dir_fd=parent)
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        gone = [_remove(child, folder) for child in os.listdir(folder)]
    finally:
        os.close(folder)
    return all(gone)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `target` only if the block succeeds. The caller holds a lock."""
    partial = target.with_name(target.name + ".partial")
    remove(partial)
    partial.mkdir(parents=True)
    try:
        yield partial
        if not (os.path.lexists(target) and exchange(partial, target)):  # a job may be running from it
            remove(target)
            partial.rename(target)
    finally:
        remove(partial)


def exchange(one: Path, other: Path) -> bool:
    """Swap two names at once. False where the system cannot, as on NFS and macOS."""
    try:
        import ctypes  # which an idle agent should not pay for
    except ImportError:
        return False
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(swap and swap(_AT_CWD, os.fsencode(one), _AT_CWD, os.fsencode(other), _EXCHANGE) == 0)


@contextlib.contextmanager
def locked(path: Path, wait: float) -> Iterator[None]:
    """Hold a lock that the kernel frees when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + wait
    with path.open("a") as stream:
        while True:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise refuse(
                        "busy",
                        f"Another process has held {path} for over {wait:.0f} s.",
                        "Let the other deploy finish, then run this one again.",
                    ) from None
                time.sleep(0.1)
        yield


def explain_os_error(error: OSError) -> Refusal:
    """The refusal for a file operation that failed where no caller expected it to."""
    place = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return refuse(
            "disk-full",
            f"The disk is full{place}: {error.strerror}.",
            "Free some space, or point deploy.home or ckpt_dir at a larger disk.",
        )
    return refuse("os-error", f"{error.strerror or error}{place}.", "Check that path and its owner.")
