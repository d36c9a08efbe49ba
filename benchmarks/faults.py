"""The soak's second half: two servers on Redis are called while things happen to them."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
from redis import Redis

from benchmarks import contenders
from benchmarks.model import BenchmarkError, Options
from benchmarks.processes import Process
from benchmarks.wire import ADD, Connection, Request, call
from tests.support.servers import free_port

WORKERS = 2
SESSIONS = 8
# Longer than any deadline of the server. What takes longer has hung.
PATIENCE_SECONDS = 45

_PID = Request("tools/call", {"name": "pid", "arguments": {}})
_TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


def _ask(port, request):
    with Connection(port) as connection:
        connection.socket.settimeout(PATIENCE_SECONDS)
        return connection.ask(request)


def _until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"Waited in vain for {what}")
        time.sleep(0.1)
    return found


def _is_answered(port, request):
    """False for a refusal that a fault excuses. A hang, a 404 or a wrong result raises."""
    try:
        with Connection(port) as connection:
            connection.socket.settimeout(PATIENCE_SECONDS)
            connection.send(request)
            reply = connection.read_reply()
    except (ConnectionError, BenchmarkError):
        return False
    if connection.status == 503 or b"may have run" in reply:
        return False
    request.check(reply)
    return True


class Site:
    def __init__(self, stack):
        self._redis_port = free_port()
        self._running_redis = stack.enter_context(contextlib.ExitStack())
        self.start_redis()
        self.admin = stack.enter_context(Redis("127.0.0.1", self._redis_port))
        arguments = ["--workers", WORKERS, "--redis", f"redis://127.0.0.1:{self._redis_port}"]
        options, module = Options(0, False), "benchmarks.servers.ours_faulty"
        self.servers = [
            stack.enter_context(contenders.ours(options, arguments=arguments, module=module))
            for _ in range(2)
        ]
        self.near, self.far = self.ports = [server.port for server in self.servers]
        _until(self._is_staffed, "the workers to start")
        self.sessions = []
        for port in self.ports * (SESSIONS // 2):
            with Connection(port) as connection:
                self.sessions.append(connection.open_session())
        requests = [ADD, *map(ADD.in_session, self.sessions)]
        self.calls = list(itertools.product(self.ports, requests))

    def start_redis(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", self._redis_port, "--save", ""]
        started = self._running_redis.enter_context(Process(command, port=self._redis_port))
        self.redis = psutil.Process(started.popen.pid)

    def stop_redis(self):
        self.redis.kill()
        self._running_redis.close()

    def workers(self, server):
        found = set()
        for child in psutil.Process(server.popen.pid).children():
            with contextlib.suppress(psutil.Error):
                if any(each.status == "LISTEN" for each in child.net_connections("tcp")):
                    found.add(child)
        return found

    def in_a_session(self, request):
        return request.in_session(self.sessions[0])

    def owner(self):
        """The worker that holds that session, and its server."""
        worker = psutil.Process(
            _ask(self.near, self.in_a_session(_PID))["structuredContent"]["result"]
        )
        return worker, next(each for each in self.servers if each.popen.pid == worker.ppid())

    def away(self):
        """A port at which that session's calls are forwarded."""
        return self.far if self.owner()[1].port == self.near else self.near

    def _is_staffed(self):
        return all(len(self.workers(server)) == WORKERS for server in self.servers)

    def is_whole(self):
        # Several times over, to come by every worker.
        return self._is_staffed() and all(itertools.starmap(_is_answered, self.calls * 8))


def forking_tools(site):
    for _ in range(17):
        _ask(site.near, call("pool", 45))


def forwarded_bursts(site):
    large = site.in_a_session(call("length", 4_000_000, text="x" * 4_000_000))
    wide = site.in_a_session(call("text", "x" * 200_000, length=200_000))
    for request, count in ((large, 12), (wide, 150)):
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(_ask, [site.away()] * count, [request] * count))


def full_redis(site):
    site.admin.config_set("maxmemory", 1)
    time.sleep(6)
    site.admin.config_set("maxmemory", 0)


def blocked_loop(site):
    start = Request("tools/call", {"name": "block", "arguments": {"seconds": 8}})
    task = _ask(site.near, replace(start, capabilities=_TASKS))["taskId"]
    poll = Request("tasks/get", {"taskId": task}, capabilities=_TASKS)

    def verdict():
        with Connection(site.far) as connection:
            connection.send(poll.with_headers({"Mcp-Name": task}))
            reply = connection.read_reply()
        status = "working" if connection.status == 503 else poll.check(reply)["status"]
        return status != "working" and status

    if (status := _until(verdict, "the task to end")) != "completed":
        raise BenchmarkError(f"The task of a worker that was only slow read {status!r}")


def crash_loop(site):
    _ask(site.near, site.in_a_session(call("lasting_pool", 1)))
    worker, server = site.owner()
    known = site.workers(server)
    worker.kill()
    (replacement,) = _until(lambda: site.workers(server) - known, "a replacement")
    time.sleep(1.5)
    replacement.kill()
    if not known - {worker} <= site.workers(server):
        raise BenchmarkError("A healthy worker was stopped")


def frozen_worker(site):
    worker, _ = site.owner()
    port = site.away()
    worker.suspend()
    with Connection(port) as connection:
        connection.send(site.in_a_session(ADD))
        if (reply := connection.read_reply()) and connection.status != 503:
            raise BenchmarkError(f"A call for a frozen worker got {reply[:300]!r}")
    _until(lambda: not worker.is_running(), "the launcher to end a frozen worker")


def dropped_subscriptions(site):
    site.admin.client_kill_filter(_type="pubsub")


def frozen_redis(site):
    site.redis.suspend()
    time.sleep(6)
    site.redis.resume()


def emptied_redis(site):
    site.stop_redis()
    time.sleep(2)
    site.start_redis()


# Each, and whether other callers may be refused meanwhile.
FAULTS = [
    (forking_tools, False),
    (forwarded_bursts, False),
    (full_redis, False),
    (blocked_loop, True),
    (crash_loop, True),
    (frozen_worker, True),
    (dropped_subscriptions, True),
    (frozen_redis, True),
    (emptied_redis, True),
]


def _bystander(calls, over):
    answered = Counter()
    for port, request in itertools.cycle(calls):
        answered[_is_answered(port, request)] += 1
        if over.wait(0.02):
            break
    return answered


def _endure(site, fault, may_refuse):
    over, began = threading.Event(), time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        bystanders = [pool.submit(_bystander, site.calls[n::4], over) for n in range(4)]
        try:
            fault(site)
            _until(site.is_whole, "every session to be served again")
        finally:
            over.set()
    answered = sum((bystander.result() for bystander in bystanders), Counter())
    name, seconds = fault.__name__.replace("_", " "), time.monotonic() - began
    tally = f"{answered[True]:>6,} answered {answered[False]:>5,} refused"
    print(f"{name:<22}{seconds:5.1f} s {tally}", flush=True)
    if answered[False] and not may_refuse:
        raise BenchmarkError("Other callers were refused")


def endure(rounds):
    with contextlib.ExitStack() as stack:
        site = Site(stack)
        for fault, may_refuse in FAULTS * rounds:
            try:
                _endure(site, fault, may_refuse)
            except (BenchmarkError, OSError) as error:
                logs = "\n".join(str(server.failure("A server said:")) for server in site.servers)
                raise BenchmarkError(f"{fault.__name__}: {error!r}\n{logs}") from error
