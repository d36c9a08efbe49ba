"""A worker process of our own launcher: it loads the server, and reports how that went."""

import functools
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from merganser.launch.failures import explain
from merganser.launch.signals import StopSignal

if TYPE_CHECKING:
    from merganser.server import MCPServer

# granian stops all the workers if a new one fails again within 5.5 s.
_PAUSE_AFTER_FAILURE_SECONDS = 6

_stop = StopSignal()


class Ready(NamedTuple):
    title: str
    path: str
    offers: str
    uses_redis: bool
    shutdown_seconds: float


def load_in_worker(
    load: Callable[[], "MCPServer"],
    workers: int,
    redis_url: str | None,
    reporter: "Connection[Any, Any]",
) -> Any:
    # Until granian sets its own, a forked worker has the parent's handlers, and cannot be stopped.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    _stop.install()
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        server = load()
    except Exception as error:
        _fail(reporter, error)
    server._service.redis_url = redis_url or server._service.redis_url
    server._app.launched_workers = workers
    server._app.on_start = functools.partial(_report, reporter, server)
    return server._app.handle


def _stop_with_parent() -> None:
    """granian's workers would go on serving after their parent was killed."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _report(reporter: "Connection[Any, Any]", server: "MCPServer", error: Exception | None) -> None:
    if error is not None:
        _fail(reporter, error)
    # What start-up made lasts for good. Each full collection would walk it, and stall the loop.
    gc.collect()
    gc.freeze()
    service, registry = server._service, server._service.registry
    counts = {
        "tool": len(registry.tools.items),
        "resource": len(registry.resources.items),
        "template": len(registry.templates.items),
        "prompt": len(registry.prompts.items),
    }
    offers = ", ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in counts.items() if n)
    title, seconds = f"{server.name} {server.version}", server.limits.shutdown_seconds
    reporter.send(
        Ready(title, server.path, offers or "nothing registered", bool(service.redis_url), seconds)
    )


def _fail(reporter: "Connection[Any, Any]", error: Exception) -> NoReturn:
    """The parent tells the user, and then stops this process."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    reporter.send(explain(error))
    if not _stop.received:
        time.sleep(_PAUSE_AFTER_FAILURE_SECONDS)
    os._exit(1)
