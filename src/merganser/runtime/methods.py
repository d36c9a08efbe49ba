"""The methods that run users' functions."""

from typing import Any

import msgspec

from merganser.core.codec import encode
from merganser.errors import INVALID_PARAMS, MCPError, ResourceNotFoundError
from merganser.handlers import completions
from merganser.handlers.prompts import Prompt
from merganser.handlers.resources import Resource
from merganser.handlers.tools import Tool, blocks_in_dicts
from merganser.protocol.envelope import quoted, read_params
from merganser.runtime import failures
from merganser.runtime.invoke import InputRequired, converse, invoke
from merganser.runtime.run import NeedsLoop, Run


async def call_tool(run: Run) -> bytes:
    call = run.call
    tool: Tool | None = call.tool
    if tool is None:
        raise MCPError(INVALID_PARAMS, f"Unknown tool: {quoted(call.name)}")
    run.authorize(tool.scopes)
    try:
        if tool.task is not None:
            tool.read_arguments(run.arguments)  # Bad arguments are no reason to start a task.
            await run.worker.tasks.begin(run, tool)
        value = await converse(run, tool.handler, lambda: tool.read_arguments(run.arguments))
        if type(value) is InputRequired:
            return run.encode_result(value)
        if tool.handler.is_method:
            value = blocks_in_dicts(value)
        return tool.render(value, call.revision, call.tail) or run.encode_result(
            tool.present(value, call.revision)
        )
    except NeedsLoop:
        raise
    except BaseException as error:
        return run.encode_result(failures.as_tool_result(run, error))


async def get_prompt(run: Run) -> bytes:
    prompt = _find_prompt(run, run.call.name or "")
    handler = prompt.handler
    value = await converse(run, handler, lambda: handler.read_arguments(run.arguments))
    if type(value) is not InputRequired:
        value = prompt.present(value, run.call.revision)
    return run.encode_result(value)


def _find_prompt(run: Run, name: str) -> Prompt:
    prompt = run.service.registry.prompts.items.get(name)
    if prompt is None:
        raise MCPError(INVALID_PARAMS, f"Unknown prompt: {quoted(name)}")
    run.authorize(prompt.handler.scopes)
    return prompt


def find_resource(run: Run, uri: str) -> tuple[Resource, dict[str, str]] | None:
    """Also refuses a caller who may not read it."""
    limit = run.service.limits.uri_length
    if len(uri) > limit:
        raise MCPError(INVALID_PARAMS, f"The URI is over {limit} characters (Limits.uri_length)")
    found = run.service.registry.find_resource(uri)
    if found is not None:
        run.authorize(found[0].handler.scopes)
    return found


async def read_resource(run: Run) -> bytes:
    uri = run.call.name or ""
    try:
        found = find_resource(run, uri)
        if found is None:
            raise ResourceNotFoundError
        resource, values = found
        handler = resource.handler
        value = await converse(run, handler, lambda: handler.read_arguments(encode(values)))
    except ResourceNotFoundError as error:
        message = str(error) or "Resource not found"
        raise MCPError(run.call.revision.resource_not_found, message, {"uri": uri}) from None
    if type(value) is InputRequired:
        return run.encode_result(value)
    hints = run.service.results.cache_hints
    if handler.scopes:
        hints = hints | {"cacheScope": "private"}  # A shared cache would ask for no scope.
    result = hints | resource.present(value, uri)
    if run.replay is not None or run.call.fields.inputResponses:
        result |= {"ttlMs": 0, "cacheScope": "private"}  # The answers are in no cache's key.
    return run.encode_result(result)


class _Reference(msgspec.Struct):
    name: str | None = None
    uri: str | None = None


class _Argument(msgspec.Struct):
    name: str
    value: str = ""


class _Known(msgspec.Struct):
    arguments: dict[str, Any] | None = None


class _CompleteParams(msgspec.Struct):
    ref: _Reference
    argument: _Argument
    context: _Known | None = None


async def complete(run: Run) -> bytes:
    params = read_params(run.params, _CompleteParams)
    registry, uri = run.service.registry, params.ref.uri
    owner: Prompt | Resource | None
    if uri is None:
        owner = _find_prompt(run, params.ref.name or "")
    elif owner := registry.templates.items.get(uri) or registry.resources.items.get(uri):
        run.authorize(owner.handler.scopes)
    else:
        raise MCPError(INVALID_PARAMS, f"Unknown resource template: {quoted(uri)}")

    name, typed = params.argument.name, params.argument.value
    if (handler := owner.completions.handlers.get(name)) is None:
        value = owner.completions.choices(name, typed)
    else:
        others = (params.context and params.context.arguments) or {}
        value = await invoke(run, handler, completions.arguments_for(handler, typed, others))
    return run.encode_result(completions.present(value))


async def list_page(run: Run) -> bytes:
    """Only with middleware: without, the router answers by itself."""
    call = run.call
    assert call.route is not None and call.route.page is not None
    return call.route.page(call.revision, call.fields.cursor)
