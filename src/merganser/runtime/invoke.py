"""Calling a user's function: on the loop or a thread, within its timeout, for as many rounds as
its asks take."""

import asyncio
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

from merganser.core.call import Call
from merganser.errors import ToolError
from merganser.handlers.content import to_plain
from merganser.handlers.context import Context
from merganser.handlers.handler import Handler
from merganser.runtime.asks import questions_in
from merganser.runtime.replay import Replay, too_many_rounds
from merganser.runtime.run import Run
from merganser.runtime.threads import Job
from merganser.schema import InputRequiredResult, MCPRequest


class InputRequired(dict[str, Any]):
    """In place of a handler's value: the result that sends its questions to the client."""


async def converse(run: Run, handler: Handler, arguments: Callable[[], dict[str, Any]]) -> Any:
    """The handler's value, or InputRequired. `arguments` gives fresh ones for each round."""
    call = run.call
    if call.fields.requestState is not None and call.stateless:
        run.replay = Replay(run)
    run.can_replay = True
    try:
        value = await (_resume(call) if call.started else invoke(run, handler, arguments()))
    except BaseException:
        if run.replay is None or not run.replay.interrupted:
            raise
    finally:
        run.can_replay = False
        if run.replay is not None:
            run.replay.release()
    if run.replay is not None and run.replay.interrupted:
        run.resume_after_interrupt()
        return InputRequired(run.replay.questions())
    if not isinstance(value, InputRequiredResult):
        return value
    if call.stateless and run.task is None:
        return InputRequired((run.replay or Replay(run)).own_result(value))

    # Here a client does not retry, so the server asks and then retries for it.
    for _ in range(run.service.limits.ask_rounds):
        retry = to_plain(value)
        retry["inputResponses"] = {
            key: await run.ask(request["method"], request.get("params") or {}, key, None)
            for key, request in questions_in(retry).items()
        }
        value = await invoke(run, handler, arguments(), retry)
        if not isinstance(value, InputRequiredResult):
            return value
    raise too_many_rounds(run.service.limits.ask_rounds)


async def invoke(
    run: Run, handler: Handler, arguments: dict[str, Any], retry: dict[str, Any] | None = None
) -> Any:
    function = handler.function
    if not handler.needs_only_arguments:
        if handler.context_parameter or handler.is_method or handler.timeout:
            run.require_loop()
        if handler.context_parameter:
            arguments[handler.context_parameter] = Context(run)
        if handler.signature.takes_request:
            arguments["_mcp_request"] = _mcp_request(run, retry)
        if handler.is_method:
            function = types.MethodType(function, run.call.request.view)
        if handler.timeout:
            return await _within_timeout(run, handler, function, arguments)
    if handler.is_async:
        run.require_loop()
        return await function(**arguments)
    return await _call(run, handler, function, arguments)


async def _call(
    run: Run, handler: Handler, function: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    if handler.threaded and run.has_loop:
        job = Job(run.worker.loop, functools.partial(function, **arguments))
        (run.submit_to_thread or run.worker.threads.submit)(job)
        await job.future
        value = job.outcome()
    else:
        value = function(**arguments)
    # Besides `async def`: a plain decorator around one.
    if not inspect.iscoroutine(value):
        return value
    with contextlib.closing(value):
        run.require_loop()
        return await value


async def _within_timeout(
    run: Run, handler: Handler, function: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    try:
        async with asyncio.timeout(handler.timeout) as deadline:
            return await _call(run, handler, function, arguments)
    # Before 3.13, once a TaskGroup has failed in it, a timeout lets its own cancellation through.
    except (TimeoutError, asyncio.CancelledError):
        if not deadline.expired():
            raise
        run.give_up()
        raise ToolError(f"Timed out after {handler.timeout:g} s.") from None


def _mcp_request(run: Run, retry: dict[str, Any] | None) -> MCPRequest:
    """The request as the handler should see it: with its own state, never with ours."""
    params = {key: value for key, value in run.params.items() if key != "requestState"}
    if retry is not None:
        params |= {key: retry[key] for key in ("inputResponses", "requestState") if key in retry}
    elif run.replay is not None and run.replay.handlers_own_state is not None:
        params["requestState"] = run.replay.handlers_own_state
    return MCPRequest(run.call.method or "", params, run.call.id)


@types.coroutine
def _resume(call: Call) -> Generator[Any, None, Any]:
    """Go on from where the compiled first step stopped."""
    coroutine, awaited, error, value = call.coroutine, call.awaited, call.raised, call.returned
    call.coroutine = call.awaited = call.raised = call.returned = None
    if error is not None:
        raise error
    if coroutine is None:
        return (yield from value) if inspect.iscoroutine(value) else value  # type: ignore[misc]
    while True:
        try:
            yield awaited
        except BaseException as thrown:
            try:
                awaited = coroutine.throw(thrown)
            except StopIteration as done:
                return done.value
        else:
            return (yield from coroutine)
