import asyncio
import importlib
import signal
import subprocess
import sys
import traceback

import pytest
from redis import Redis

from merganser.cluster import redis
from merganser.cluster.base import ClusterUnavailableError, WorkerGoneError, WorkerLostError
from tests.cluster.members import until
from tests.support.needs import need_program
from tests.support.redis_server import RedisServer

PASSWORD = "s3cr3t/p@ss"


@pytest.fixture
def url(redis_server):
    return redis_server.url


@pytest.fixture
def admin(url):
    with Redis.from_url(url) as client:
        yield client


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(redis, "BEAT_SECONDS", 0.15)


def hold_back(member):
    """Keep a member from reconnecting until the returned event is set."""
    released, connect = asyncio.Event(), member.cluster._connect

    async def connect_later():
        await released.wait()
        await connect()

    member.cluster._connect = connect_later
    return released


async def test_a_stored_value_outlives_its_worker_until_it_expires(join):
    a, b = await join(), await join()
    await a.cluster.store("long", b"\xff\x00", 60)
    await a.cluster.store("short", b"value", 0.01)
    await a.cluster.close()
    await asyncio.sleep(0.03)
    loads = [b.cluster.load(key) for key in ("long", "short", "never")]
    assert await asyncio.gather(*loads) == [b"\xff\x00", None, None]


async def test_databases_are_apart(join, url):
    a, b, stranger = await join(), await join(), await join(url=f"{url}/1")
    a.cluster.broadcast(b"ours")
    await a.cluster.store("key", b"ours", 60)
    await until(lambda: b.heard)
    assert (await stranger.cluster.load("key"), stranger.heard) == (None, [])
    assert stranger.cluster.keys != a.cluster.keys


async def test_options_in_the_url_do_not_change_the_replies(join, url):
    a, b = await join(), await join(url=f"{url}?protocol=3&decode_responses=1&max_connections=1")
    assert await b.ask(a, b"echo \xff") == [b"\xff"]


async def test_everything_recovers_from_a_restart(join, redis_server):
    a, b = await join(), await join()
    keys = a.cluster.keys
    frames = a.forward(b, b"hold")
    await anext(frames)
    redis_server.stop()
    async with asyncio.timeout(2):
        with pytest.raises(WorkerLostError):
            await anext(frames)
        for attempt in (a.ask(b, b"echo"), a.cluster.store("k", b"", 1), a.cluster.load("k")):
            with pytest.raises(ClusterUnavailableError):
                await attempt
    redis_server.start()
    newcomer = await join()
    await until(lambda: a.misses and b.misses)
    a.cluster.broadcast(b"back")
    assert await a.ask(b, b"echo back") == [b"back"]
    await until(lambda: b.heard == newcomer.heard == [b"back"])
    assert (b.served, b.cancelled) == ([b"hold", b"echo back"], 1)
    assert a.cluster.keys == newcomer.cluster.keys == keys


async def test_a_worker_that_is_slow_to_return_keeps_its_calls_and_its_key(join, redis_server):
    old = await join()
    released = hold_back(old)
    redis_server.stop()
    redis_server.start()
    new = await join()
    assert new.cluster.keys != old.cluster.keys
    call = asyncio.create_task(new.ask(old, b"echo once"))
    await asyncio.sleep(0.3)
    released.set()
    assert (await call, old.served) == ([b"once"], [b"echo once"])
    await until(lambda: len(new.cluster.keys) == 2, seconds=0.5)
    assert set(new.cluster.keys) == set(old.cluster.keys) == set((await join()).cluster.keys)


@pytest.mark.usefixtures("quick_beats")
async def test_calls_end_on_both_sides_when_only_one_reconnects(join, admin):
    a, b = await join(), await join()
    outward, inward = a.forward(b, b"hold"), b.forward(a, b"hold")
    await anext(outward), await anext(inward)
    admin.client_kill_filter(_id=max(int(client["id"]) for client in admin.client_list("pubsub")))
    for frames in (outward, inward):
        with pytest.raises(WorkerLostError):
            await asyncio.wait_for(anext(frames), 3)
    await until(lambda: a.cancelled and b.cancelled and b.misses)
    assert await a.ask(b, b"echo on") == [b"on"]


async def test_a_broadcast_that_the_sender_lost_is_reported(join, admin):
    a, b = await join(), await join()
    writers = [int(c["id"]) for c in admin.client_list("normal") if c["cmd"] != "client|list"]
    admin.client_kill_filter(_id=min(writers))
    a.cluster.broadcast(b"lost")
    await until(lambda: b.misses)
    assert b.heard == []


async def test_close_waits_out_a_short_outage_for_its_broadcasts(join, admin):
    job, b = await join(), await join()
    released = hold_back(job)
    admin.client_kill_filter(_id=min(int(client["id"]) for client in admin.client_list("pubsub")))
    await asyncio.sleep(0.05)
    job.cluster.broadcast(b"done")
    asyncio.get_running_loop().call_later(0.1, released.set)
    await job.cluster.close()
    await until(lambda: b.heard or b.misses)
    assert b.heard == [b"done"]


@pytest.mark.usefixtures("quick_beats")
async def test_a_quiet_call_stays_open(join):
    a, b = await join(), await join()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(a.ask(b, b"hold"), redis.BEAT_SECONDS * 8)
    assert a.misses == b.misses == 0


@pytest.mark.usefixtures("quick_beats")
async def test_a_frozen_worker_is_lost_and_then_gone_until_it_thaws(join, spawn):
    a, remote = await join(), await spawn()
    # Frozen before it has set the timer of its first beat, it would wait a whole beat on thawing.
    assert await a.ask(remote, b"echo awake") == [b"awake"]
    remote.signal(signal.SIGSTOP)
    with pytest.raises(WorkerLostError, match="stopped answering"):
        await asyncio.wait_for(a.ask(remote, b"hold"), 3)
    await asyncio.sleep(redis.GRACE_SECONDS)
    with pytest.raises(WorkerGoneError):
        await a.ask(remote, b"echo")
    remote.signal(signal.SIGCONT)
    await asyncio.sleep(0.5)
    assert await a.ask(remote, b"echo thawed") == [b"thawed"]


@pytest.mark.usefixtures("quick_beats")
async def test_a_frozen_redis_is_unavailable(join, redis_server):
    a = await join()
    redis_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(ClusterUnavailableError, match="no answer"):
        await asyncio.wait_for(a.cluster.load("key"), 3)
    redis_server.process.send_signal(signal.SIGCONT)
    await until(lambda: a.misses)
    assert await a.cluster.load("key") is None


async def test_a_refused_command_fails_alone(join, admin):
    a = await join()
    admin.execute_command("ACL", "SETUSER", "default", "-get")
    with pytest.raises(ClusterUnavailableError, match="refused"):
        await a.cluster.load("key")
    await a.cluster.store("key", b"value", 1)
    assert a.misses == 0


async def test_a_foreign_message_is_ignored(join, admin, caplog):
    a, b = await join(), await join()
    admin.publish(*admin.pubsub_channels("*:all"), b"a message from some other program")
    a.cluster.broadcast(b"ours")
    await until(lambda: b.heard)
    assert (b.heard, b.misses) == ([b"ours"], 0)
    assert "foreign message" in caplog.text


async def test_tls_and_a_password(join, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    arguments = [need_program("openssl"), *command.split(), "-out", certificate, "-keyout", key]
    await asyncio.to_thread(subprocess.run, arguments, check=True, capture_output=True)
    with RedisServer(password=PASSWORD, tls=(certificate, key)) as server:
        a, b = await join(url=server.url), await join(url=server.url)
        assert await a.ask(b, b"echo safe") == [b"safe"]
        with pytest.raises(ClusterUnavailableError, match="certificate verify failed"):
            await join(url=server.url.partition("?")[0])
        await a.cluster.close()
        await b.cluster.close()


@pytest.mark.parametrize(
    ("template", "running", "cause"),
    [
        ("redis://:s3cr3t@127.0.0.1:{}", False, r"127\.0\.0\.1:\d+ is unavailable: .*connect"),
        ("redis://:s3cr3t@127.0.0.1:{}", True, "invalid username-password"),
        ("redis://127.0.0.1:{}", True, "Authentication required"),
        ("redis://:s3cr3t/x@127.0.0.1:{}", True, "URL is not valid"),
        ("redis://:s3cr3t@127.0.0.1:{}?colour=red", True, "URL is not valid"),
        ("http://:s3cr3t@127.0.0.1:{}", True, "URL is not valid"),
    ],
)
async def test_a_failed_start_names_its_cause_and_no_password(join, template, running, cause):
    with RedisServer(password=PASSWORD) as server:
        if not running:
            server.stop()
        with pytest.raises(ClusterUnavailableError, match=cause) as caught:
            await join(url=template.format(server.port))
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis.asyncio.connection", None)
    monkeypatch.delitem(sys.modules, "merganser.cluster.redis_connection")
    with pytest.raises(ImportError, match="the `redis` extra"):
        importlib.import_module("merganser.cluster.redis_connection")
