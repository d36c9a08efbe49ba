"""Asking the client, on a revision where a server can send requests, and what all asks share."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from merganser.core.codec import encode, one_line
from merganser.errors import AskError, AskTimeoutError, MissingCapabilityError, ResultError
from merganser.protocol.revisions import Revision

if TYPE_CHECKING:
    from merganser.runtime.run import Run
    from merganser.runtime.sessions import Session

_ELICIT = "elicitation/create"
_CAPABILITY = {"sampling/createMessage": "sampling", "roots/list": "roots", _ELICIT: "elicitation"}


def questions_in(result: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Those of an InputRequiredResult that a handler made itself."""
    questions: dict[str, Any] = result.get("inputRequests", {})
    if not all(isinstance(q, dict) and q.get("method") in _CAPABILITY for q in questions.values()):
        raise ResultError(f"each of inputRequests needs a method out of {', '.join(_CAPABILITY)}")
    return questions


def check_capabilities(run: "Run", requests: list[Mapping[str, Any]]) -> None:
    """Refuse to ask for what the client did not declare."""
    required: dict[str, dict[str, Any]] = {}
    for request in requests:
        name = _CAPABILITY.get(request["method"])
        if name is None:
            continue
        declared = run.client_capabilities.get(name)
        feature = _feature_needed(request["method"], request.get("params") or {}, declared)
        if feature is not None:
            has_it = isinstance(declared, dict) and isinstance(declared.get(feature), dict)
            if not has_it:
                required.setdefault(name, {})[feature] = {}
        elif not isinstance(declared, dict):
            required.setdefault(name, {})
    if required:
        raise MissingCapabilityError(required)


def _feature_needed(method: str, params: Mapping[str, Any], declared: object) -> str | None:
    if method == _ELICIT:
        if params.get("mode") == "url":
            return "url"
        # A client that names no mode has forms; one that names only URLs has not.
        return "form" if isinstance(declared, dict) and "url" in declared else None
    return "tools" if "tools" in params else None


def _for_revision(method: str, params: dict[str, Any], revision: Revision) -> dict[str, Any]:
    if method != _ELICIT:
        return params
    mode = params.get("mode", "form")
    if mode not in revision.elicitation_modes:
        raise AskError(f"The client's protocol, {revision.version}, has no {mode} elicitation.")
    if mode == "url" and revision.elicitation_ids:
        return {"elicitationId": secrets.token_urlsafe(), **params}
    return params


async def await_answer(
    answer: asyncio.Future[dict[str, Any]], method: str, seconds: float
) -> dict[str, Any]:
    try:
        async with asyncio.timeout(seconds):
            return await answer
    except TimeoutError:
        raise AskTimeoutError(f"The client did not answer {method} in {seconds:g} s.") from None


async def ask_in_session(
    run: "Run", session: "Session", method: str, params: dict[str, Any], seconds: float
) -> dict[str, Any]:
    params = _for_revision(method, params, session.revision)
    check_capabilities(run, [{"method": method, "params": params}])
    on_own_stream = run.outlet.streams and not run.finished
    if run.worker.draining:
        raise AskError("The server is shutting down.")
    if not (on_own_stream or session.listening or not session.expires):
        raise AskError(f"{method} cannot reach a client that accepts no event stream.")

    session.asked += 1
    ask_id = session.asked
    answer = session.asks[ask_id] = run.worker.loop.create_future()
    message = encode({"jsonrpc": "2.0", "id": ask_id, "method": method, "params": params})
    try:
        if on_own_stream:
            await run.outlet.emit(message, answer)
        else:
            session.post(one_line(message).removesuffix(b"}}"))
        return await await_answer(answer, method, seconds)
    except (AskTimeoutError, asyncio.CancelledError) as error:
        # So that the client can take its dialog down.
        reason = "Timed out" if isinstance(error, AskTimeoutError) else "No longer needed"
        await run.send("notifications/cancelled", {"requestId": ask_id, "reason": reason})
        raise
    finally:
        del session.asks[ask_id]
        answer.cancel()
