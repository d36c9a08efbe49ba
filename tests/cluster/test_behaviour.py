"""What both back ends promise."""

import asyncio
import os

import pytest

from merganser.cluster import redis
from merganser.cluster.base import WorkerGoneError, WorkerLostError
from merganser.cluster.broadcasts import MOST_WAITING_BYTES
from merganser.cluster.link import WINDOW_BYTES
from tests.cluster.members import Member, make_cluster, until


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(redis, "GRACE_SECONDS", 0.4)
    monkeypatch.setattr(redis, "KEY_WAIT_SECONDS", 0)


@pytest.fixture
async def pair(join):
    return await join(), await join()


@pytest.mark.parametrize("count", [0, 1, 10_000])
async def test_frames_arrive_in_order(pair, count):
    a, b = pair
    assert await a.ask(b, b"count %d" % count) == [b"%d" % n for n in range(count)]


@pytest.mark.parametrize("size", [0, 65_536, 65_537, 4_000_000])
async def test_any_bytes_pass_both_ways(pair, size):
    a, b = pair
    data = os.urandom(size)
    assert await a.ask(b, b"echo " + data) == await b.ask(a, b"echo " + data) == [data]


async def test_a_frame_may_exceed_the_buffer_that_redis_gives_a_subscriber(pair):
    a, b = pair
    frames = a.forward(b, b"flood 40000000")
    assert len(await anext(frames)) == 40_000_000
    await frames.aclose()


async def test_concurrent_calls_stay_apart_and_run_once(pair):
    a, b = pair
    answers = await asyncio.gather(*(a.ask(b, b"echo %d" % n) for n in range(500)))
    assert answers == [[b"%d" % n] for n in range(500)]
    assert len(b.served) == 500


async def test_concurrent_sends_do_not_mix_their_frames(pair):
    a, b = pair
    assert await a.ask(b, b"together xy") == [b"x" * 500_000, b"y" * 500_000]


@pytest.mark.parametrize("size", [0, 10_000])
async def test_a_stalled_reader_stalls_only_its_own_sender(pair, size):
    a, b = pair
    frames = a.forward(b, b"flood %d" % size)
    await anext(frames)
    assert await a.ask(b, b"echo past") == [b"past"]
    stalled_at = b.sent
    await asyncio.sleep(0.05)
    assert b.sent == stalled_at <= WINDOW_BYTES / max(size, 100) + 1
    for _ in range(2 * stalled_at):
        await anext(frames)
    assert b.sent > stalled_at
    await frames.aclose()
    await until(lambda: b.cancelled == 1)


async def test_cancelling_the_reader_cancels_the_serving(pair):
    a, b = pair
    call = asyncio.create_task(a.ask(b, b"hold"))
    await until(lambda: b.served)
    call.cancel()
    await until(lambda: b.cancelled)
    assert call.cancelled()


async def test_a_failure_follows_the_frames_before_it(pair, caplog):
    a, b = pair
    frames = a.forward(b, b"fail")
    assert await anext(frames) == b"before"
    with pytest.raises(WorkerLostError):
        await anext(frames)
    assert "a member's bug" in caplog.text


@pytest.mark.parametrize("worker", ["0123456789ab", "", "../x"])
async def test_an_unknown_worker_is_gone(join, worker):
    a = await join()
    with pytest.raises(WorkerGoneError):
        await anext(a.cluster.forward(worker, b"echo"))


async def test_closing_ends_the_calls_in_both_directions(pair):
    a, b = pair
    outward, inward = a.forward(b, b"hold"), b.forward(a, b"hold")
    await anext(outward), await anext(inward)
    await b.cluster.close()
    for frames in (outward, inward):
        with pytest.raises(WorkerLostError):
            await anext(frames)
    await until(lambda: a.cancelled == b.cancelled == 1)
    with pytest.raises(WorkerGoneError):
        await a.ask(b, b"echo")
    assert a.misses == 0


async def test_members_that_start_together_hear_all_others_once_and_in_order(join):
    members = await asyncio.gather(*(join() for _ in range(4)))
    for number in range(200):
        for member in members:
            member.cluster.broadcast(b"%b %d" % (member.worker.encode(), number))
        if number % 7 == 0:
            await asyncio.sleep(0)
    await until(lambda: all(len(member.heard) >= 600 for member in members))
    for member in members:
        for sender in members:
            heard = [int(m.split()[1]) for m in member.heard if sender.worker.encode() in m]
            assert heard == ([] if sender is member else list(range(200)))
        assert member.misses == 0
        assert member.cluster.keys == members[0].cluster.keys


async def test_a_broadcast_reaches_a_member_that_has_just_started(pair):
    a, b = pair
    a.cluster.broadcast(b"welcome")
    await until(lambda: b.heard)
    assert b.heard == [b"welcome"]


async def test_a_short_lived_member_loses_nothing(join, namespace, url):
    a = await join()
    job = make_cluster(Member(), namespace, url)
    job.broadcast(b"before start")
    await job.start()
    job.broadcast(b"before close")
    await job.close()
    await until(lambda: len(a.heard) == 2)
    assert (a.heard, a.misses) == ([b"before start", b"before close"], 0)


async def test_a_burst_past_the_bound_ends_in_missed(pair):
    a, b = pair
    for _ in range(10):
        a.cluster.broadcast(bytes(MOST_WAITING_BYTES // 4 - 100))
    await until(lambda: b.misses)
    a.cluster.broadcast(b"after")
    await until(lambda: b.heard[-1] == b"after")
    assert (len(b.heard), b.misses) == (5, 1)


async def test_a_listener_that_raises_still_hears_the_rest(pair, caplog):
    a, b = pair
    a.cluster.broadcast(b"poison")
    a.cluster.broadcast(b"next")
    await until(lambda: b.heard == [b"next"])
    assert "a member's bug" in caplog.text


async def test_namespaces_are_apart(join):
    a, b, stranger = await join(), await join(), await join("another: application/é")
    a.cluster.broadcast(b"ours")
    with pytest.raises(WorkerGoneError):
        await a.ask(stranger, b"echo")
    await until(lambda: b.heard)
    assert stranger.heard == []


async def test_a_killed_worker_fails_its_callers_and_frees_those_it_called(
    pair, spawn, monkeypatch
):
    monkeypatch.undo()  # The other process has the real grace.
    a, b = pair
    remote = await spawn()
    assert remote.keys == a.cluster.keys
    frames = a.forward(remote, b"call " + b.worker.encode())
    assert await anext(frames) == b"holding"
    remote.kill()
    async with asyncio.timeout(7):
        with pytest.raises(WorkerLostError):
            await anext(frames)
        await until(lambda: b.cancelled)
        with pytest.raises(WorkerGoneError):
            await a.ask(remote, b"echo")
    assert await a.ask(b, b"echo on") == [b"on"]
    assert await a.ask(await spawn(), b"echo respawned") == [b"respawned"]
