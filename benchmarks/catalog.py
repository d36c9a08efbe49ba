"""Every benchmark, with its contenders and targets."""

from functools import partial

from benchmarks import calls, contenders, growth, local, streams, workers
from benchmarks.model import Benchmark, Target
from benchmarks.peers import FASTMCP, SDK, TYPESCRIPT, UTILS
from benchmarks.wire import ADD, LIST, ROWS, Connection

OURS, BARE, ONE_READ = "Merganser", "bare", "bare, one read"
SDK_ON_GRANIAN = f"{SDK}, granian"
RATE, DELIVERIES = "calls/s", "deliveries/s"

_STARTERS = {
    OURS: contenders.ours,
    "Merganser, RSGI": contenders.ours_on_rsgi,
    "Merganser, view": partial(contenders.ours, module="ours_view"),
    BARE: contenders.bare,
    ONE_READ: partial(contenders.bare, app="one_read"),
    "bare, RSGI": partial(contenders.bare, app="rsgi"),
    "bare, run_in_executor": partial(contenders.bare, app="executor"),
    SDK: partial(contenders.asgi_peer, peer=SDK),
    SDK_ON_GRANIAN: partial(contenders.asgi_peer, peer=SDK, host="granian"),
    FASTMCP: partial(contenders.asgi_peer, peer=FASTMCP, host="granian"),
    f"{FASTMCP}, uvicorn": partial(contenders.asgi_peer, peer=FASTMCP),
    UTILS: contenders.flask_peer,
    f"{UTILS}, 1 thread": partial(contenders.flask_peer, threads=1),
    f"{UTILS}, 16 threads": partial(contenders.flask_peer, threads=16),
    TYPESCRIPT: contenders.typescript_peer,
}


def _over_http(work, request, *labels, connections=64):
    return {
        label: partial(
            calls.plain,
            partial(_STARTERS[label], work),
            request,
            connections=connections,
            warm_up=15 if label == TYPESCRIPT else 1,  # Node's compiler needs longer.
        )
        for label in labels
    }


def _growth(name, title, grow, usual):
    large, small = f"{usual * 10:,}", f"{usual:,}"
    return Benchmark(
        f"growth-{name}",
        title,
        {
            large: partial(growth.at_size, grow, usual * 10),
            small: partial(growth.at_size, grow, usual),
        },
        # Linear is 10 and quadratic is 100. The slack is for caches and the allocator.
        tuple(Target(large, figure, "≤", 15, small) for figure in ("ms", "peak growth MiB")),
    )


def _across_workers(trial):
    return {
        "same worker": partial(trial, workers.one_machine, False),
        "other worker, one machine": partial(trial, workers.one_machine, True),
        "other worker, Redis": partial(trial, workers.over_redis, True),
    }


_BARE_STREAMS = partial(contenders.bare, "add", "streams")
_VARIANTS = {
    "Merganser, session": calls.in_session,
    "Merganser, bearer token": calls.with_static_token,
    "Merganser, JWT": calls.with_jwt,
    **_over_http("add", ADD, "Merganser, view"),
}
_IDLE = {
    OURS: partial(streams.idle, contenders.ours_full, Connection.listen),
    "Merganser, sessions": partial(
        streams.idle, contenders.ours_full, Connection.listen_in_session
    ),
}

BENCHMARKS = [
    Benchmark(
        "add",
        "`async def add`, 64 connections",
        _over_http(
            "add", ADD, OURS, BARE, ONE_READ, SDK, SDK_ON_GRANIAN, FASTMCP, UTILS, TYPESCRIPT
        ),
        (
            Target(OURS, RATE, "≥", 0.85, BARE),
            Target(OURS, RATE, "≥", 9, SDK),
            Target(OURS, "worker MiB", "≤", 0.6, SDK),
        ),
        rounds=7,
        charted=True,
    ),
    Benchmark(
        "variants",
        "`add` in a session, with a token and a scope, and in a view",
        _over_http("add", ADD, OURS) | _VARIANTS,
        tuple(Target(label, RATE, "≥", 0.85, OURS) for label in _VARIANTS),
        rounds=9,  # The contenders are closer to each other than one round is to the next.
    ),
    Benchmark(
        "threaded",
        "`def add`, in the thread pool",
        _over_http("threaded", ADD, OURS, BARE, ONE_READ, "bare, run_in_executor", SDK),
        (Target(OURS, RATE, "≥", 0.55, BARE), Target(OURS, RATE, "≥", 8, SDK)),
    ),
    Benchmark(
        "rows",
        "A typed result of 1,000 rows, 4 connections",
        _over_http("rows", ROWS, OURS, SDK, FASTMCP, UTILS, TYPESCRIPT, connections=4),
        (Target(OURS, RATE, "≥", 10, SDK),),
        charted=True,
    ),
    Benchmark(
        "list",
        "`tools/list` of 100 tools",
        _over_http("list", LIST, OURS, BARE, ONE_READ, SDK),
        (Target(OURS, RATE, "≥", 0.85, BARE),),
    ),
    Benchmark(
        "round-trip",
        "`add` on one connection",
        _over_http("add", ADD, OURS, BARE, ONE_READ, SDK, connections=1),
    ),
    Benchmark(
        "redis",
        "A tool that awaits a Redis look-up",
        {
            OURS: partial(calls.with_redis, partial(contenders.ours, "redis")),
            BARE: partial(calls.with_redis, partial(contenders.bare, "redis", "redis")),
            SDK: partial(calls.with_redis, partial(_STARTERS[SDK], "redis")),
        },
        charted=True,
    ),
    Benchmark(
        "rsgi",
        "RSGI beside ASGI",
        _over_http("add", ADD, OURS, "Merganser, RSGI", "bare, RSGI"),
    ),
    Benchmark(
        "in-process",
        "One call in process, bytes in and bytes out",
        {
            OURS: partial(local.in_process, None, "handle_bytes"),
            UTILS: partial(local.in_process, UTILS, "handle_bytes"),
            "Merganser, handle_message": partial(local.in_process, None, "handle_message"),
            f"{UTILS}, handle_message": partial(local.in_process, UTILS, "handle_message"),
        },
        (Target(OURS, RATE, "≥", 6, UTILS),),
    ),
    Benchmark(
        "stdio",
        "stdio, 100 calls in flight",
        {OURS: partial(local.stdio_calls, None), SDK: partial(local.stdio_calls, SDK)},
        (Target(OURS, RATE, "≥", 15, SDK),),
        charted=True,
    ),
    Benchmark(
        "stdio-start",
        "stdio, process start to first reply",
        {OURS: partial(local.stdio_start, None), SDK: partial(local.stdio_start, SDK)},
        (Target(OURS, "ms", "≤", 0.2, SDK),),
        rounds=5,
    ),
    Benchmark(
        "fan-out",
        "Fan-out to 1,000 listeners, in bursts of 100",
        {
            OURS: partial(streams.fan_out, contenders.ours_full),
            BARE: partial(streams.fan_out, _BARE_STREAMS),
            SDK: partial(streams.fan_out, partial(_STARTERS[SDK], "streams")),
        },
        (Target(OURS, DELIVERIES, "≥", 200, SDK), Target(OURS, DELIVERIES, "≥", 0.8, BARE)),
        charted=True,
    ),
    Benchmark(
        "idle",
        "10,000 idle streams",
        _IDLE | {BARE: partial(streams.idle, _BARE_STREAMS, Connection.listen)},
        tuple(Target(label, "KiB a stream", "≤", 40) for label in _IDLE),
        rounds=1,
    ),
    Benchmark(
        "stalled",
        "A million updates to four readers, beside one that has stopped reading",
        {
            "one stalled": partial(streams.stalled, contenders.ours_full, True),
            "none stalled": partial(streams.stalled, contenders.ours_full, False),
        },
        (
            Target("one stalled", DELIVERIES, "≥", 0.85, "none stalled"),
            Target("one stalled", "peak growth MiB", "≤", 32),
        ),
    ),
    Benchmark(
        "forwarded", "A session call, by where it lands", _across_workers(workers.session_calls)
    ),
    Benchmark(
        "cross-fan-out", "Fan-out, by where the listeners are", _across_workers(workers.fan_out)
    ),
    _growth("tools", "Registering tools", growth.tools, 100),
    _growth("templates", "Registering resource templates", growth.templates, 100),
    _growth("argument", "One call, by the characters in its argument", growth.argument, 300_000),
    _growth("sessions", "Opening sessions", growth.sessions, 1000),
    Benchmark(
        "peer-settings",
        "The peers' `add`, on the settings chosen and on the runners-up",
        _over_http("add", ADD, *(s for s in _STARTERS if s.startswith((SDK, FASTMCP, UTILS)))),
        by_default=False,
    ),
]
