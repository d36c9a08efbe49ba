"""What a client is told when user code raises. An unplanned error's text goes to the log alone."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING, Any

from merganser.errors import (
    MCPError,
    MissingCapabilityError,
    RefusalError,
    ResultError,
    ToolError,
)
from merganser.handlers.content import text_block
from merganser.protocol.envelope import quoted

if TYPE_CHECKING:
    from merganser.runtime.run import Run

logger = logging.getLogger("merganser")


def as_protocol_error(run: "Run", error: BaseException) -> MCPError:
    error = _cause(run, error)
    if isinstance(error, MCPError):
        return error
    return MCPError(str(error) if isinstance(error, ToolError) else _report(run, error))


def as_tool_result(run: "Run", error: BaseException) -> dict[str, Any]:
    """The `isError` result. Protocol errors are raised on."""
    error = _cause(run, error)
    # Sessions have no code for a missing capability, so there the model is told.
    told = isinstance(error, MissingCapabilityError) and not run.call.stateless
    if isinstance(error, MCPError) and not told:
        raise error
    text = str(error) if told or isinstance(error, ToolError) else _report(run, error)
    return {"content": [text_block(text or "The tool failed.")], "isError": True}


def as_refusal(what: str, error: BaseException, debug: bool) -> MCPError:
    """For user code that runs before any call does: a verifier, or a view's constructor."""
    if isinstance(error, MCPError):
        return error
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    if task is not None and task.cancelling():
        raise error
    return RefusalError(500, report(what, error, debug))


def report(what: str, error: BaseException, debug: bool) -> str:
    """Log the error, and give a message that points at the log line."""
    reference = os.urandom(4).hex()
    logger.error("%s failed [%s]", what, reference, exc_info=error)
    if isinstance(error, ResultError):
        return f"The server's result was not sent: {error} (log reference {reference})."
    detail = f": {type(error).__name__}: {error}" if debug else ""
    return f"Internal error{detail} (log reference {reference})."


def _report(run: "Run", error: BaseException) -> str:
    call = run.call
    # A URI holds a template's arguments, which stay out of the log.
    named = call.route is not None and call.route.name_field == "name"
    what = f"{call.method} {quoted(call.name)}" if named else quoted(call.method)
    return report(what, error, run.service.debug)


def _cause(run: "Run", error: BaseException) -> BaseException:
    if isinstance(error, asyncio.CancelledError) and run.is_being_cancelled():
        raise error
    # A TaskGroup wraps what its tasks raise.
    if isinstance(error, BaseExceptionGroup) and error.split((MCPError, ToolError))[1] is None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
    return error
