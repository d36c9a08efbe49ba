import pytest

from tests.support.deployments import deploy
from tests.support.wire import LEGACY, Wire, text_of


@pytest.mark.parametrize("kind", ["merganser", "rsgi", "asgi", "uvicorn", "workers"])
def test_streams_end_calls_finish_and_the_lifespan_closes(kind):
    with deploy(kind) as server, Wire(server.url) as wire, Wire(server.url, LEGACY) as session:
        listening, standalone = wire.listen("notes://a"), session.listen()
        calls = {
            "async": wire.start("sleep", seconds=1, tag="async"),
            "thread": wire.start("block", seconds=1, tag="thread"),
            **{f"in {n}": session.start("sleep", seconds=1, tag=f"in {n}") for n in range(4)},
        }
        asking = session.start("ask_name")
        asking.next()
        for tag in calls:
            server.journal.wait_for(f"{tag} started")
        server.process.terminate()

        assert [message["id"] for message in listening.rest()] == [listening.id]
        assert standalone.rest() == []
        assert text_of(asking.reply()) == "The server is shutting down."
        assert [text_of(call.reply()) for call in calls.values()] == [
            "slept",
            "merganser",
            *["slept"] * 4,
        ]
        # uvicorn raises the signal again once it has shut down.
        assert server.process.wait(8) == (-15 if kind == "uvicorn" else 0)
        assert server.journal.count("lifespan closed") == server.worker_count
        assert "Traceback" not in server.log


def test_a_call_past_the_deadline_gets_an_error():
    with deploy(shutdown_seconds=0.3) as server, Wire(server.url) as wire:
        calls = [wire.start(tool, seconds=60, tag=tool) for tool in ("sleep", "block")]
        server.journal.wait_for("sleep started")
        server.journal.wait_for("block started")
        assert server.stop() == 0
        for call in calls:
            assert (
                call.reply()["error"]["message"] == "The server shut down before the call finished"
            )
        assert server.journal.count("lifespan closed") == 1


def test_a_stalled_reader_cannot_keep_the_lifespan_open_or_the_process_alive():
    with deploy(shutdown_seconds=0.3) as server, Wire(server.url) as wire:
        loud = "notes://" + "x" * 1000
        wire.listen(loud)
        for _ in range(20):
            wire.call("touch", uris=[loud], times=1000)
        assert server.stop() == 0
        assert server.journal.count("lifespan closed") == 1
