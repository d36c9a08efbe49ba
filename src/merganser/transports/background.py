"""A worker on a thread of its own, for callers that have no event loop."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable

from merganser.runtime.worker import Worker


class Background:
    """Starts on first use, again after a fork or a failed start, and closes at exit."""

    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._make_worker = make_worker
        self._worker: Worker | None = None
        self._thread: threading.Thread | None = None
        self._process = 0
        self._lock = threading.Lock()

    def worker(self) -> Worker:
        """It may not have started yet: await its `started`, on its own loop."""
        with self._lock:
            if self._worker is None or self._worker.closed or self._process != os.getpid():
                created = threading.Event()
                self._process = os.getpid()
                self._thread = threading.Thread(
                    target=asyncio.run, args=[self._live(created)], name="merganser", daemon=True
                )
                self._thread.start()
                created.wait()
                atexit.unregister(self.close)
                atexit.register(self.close)
            assert self._worker is not None
            return self._worker

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None and self._thread is not None and self._process == os.getpid():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                worker.loop.call_soon_threadsafe(worker.close_soon)
            self._thread.join()

    async def _live(self, created: threading.Event) -> None:
        try:
            self._worker = worker = self._make_worker()
        finally:
            created.set()
        await worker.until_closed()
