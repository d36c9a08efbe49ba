"""The private directory in which the workers of one machine keep their sockets."""

import contextlib
import hmac
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

from merganser.cluster import wire
from merganser.cluster.base import ClusterUnavailableError, WorkerGoneError
from merganser.cluster.secret import process_tree_key

# A socket's path holds 104 bytes on macOS, and ours adds up to 57 to the temporary directory.
_LONGEST_PARENT = 46
# The last worker to leave removes the directory, perhaps just as a new one has found it.
_BIND_ATTEMPTS = 5


def _digest(text: str) -> str:
    return hmac.digest(process_tree_key(), f"directory {text}".encode(), "sha256").hex()[:14]


def _prefix() -> Path:
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT:
        parent = "/tmp"
    return Path(parent, f"merganser{wire.VERSION}-{_digest('')}-")


def remove_directory() -> None:
    """Clear what this process tree has left behind. For its parent, once the workers are gone."""
    with contextlib.suppress(OSError):
        prefix = _prefix()
        for path in prefix.parent.glob(f"{prefix.name}*"):
            shutil.rmtree(path, ignore_errors=True)


class Directory:
    def __init__(self, namespace: str) -> None:
        self.path = Path(f"{_prefix()}{_digest(f'of {namespace}')}")

    def listen(self, worker: str) -> socket.socket:
        for _ in range(_BIND_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError):
                return self._listen(worker)
        return self._listen(worker)

    def _listen(self, worker: str) -> socket.socket:
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(0o700)
        self._check_private()
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.setblocking(False)
            # Hidden until it listens, since a socket that refuses is taken for a dead worker's.
            hidden = self.path / f".{worker}"
            listener.bind(str(hidden))
            listener.listen(socket.SOMAXCONN)
            hidden.rename(self.path / worker)
            on_failure.pop_all()
        return listener

    def _check_private(self) -> None:
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise ClusterUnavailableError(f"{self.path} is not a private directory of this user")

    def workers(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.path) if name.isalnum()]
        except OSError:
            return []

    def connect(self, worker: str) -> socket.socket:
        """Never waits. A dead worker's socket is removed."""
        if worker.isalnum():
            try:
                self._check_private()
                with contextlib.ExitStack() as on_failure:
                    connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    connection.setblocking(False)
                    connection.connect(str(self.path / worker))
                    on_failure.pop_all()
                return connection
            except (FileNotFoundError, ConnectionRefusedError):
                self.remove(worker)
            except OSError as error:
                raise ClusterUnavailableError(f"Cannot reach worker {worker}: {error}") from None
        raise WorkerGoneError(f"There is no worker {worker}")

    def remove(self, worker: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / worker).unlink()

    def tidy(self) -> None:
        """Remove the sockets of dead workers, and the directory if that leaves it empty."""
        for worker in self.workers():
            with contextlib.suppress(WorkerGoneError, ClusterUnavailableError):
                self.connect(worker).close()
        with contextlib.suppress(OSError):
            self.path.rmdir()
