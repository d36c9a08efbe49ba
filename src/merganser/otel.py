"""Spans and a duration metric, by OpenTelemetry's semantic conventions for MCP."""

import asyncio
import contextlib
import time
from importlib.metadata import version
from typing import Any, cast

import msgspec

from merganser.errors import INTERNAL_ERROR, MCPError
from merganser.handlers.extensions import Call, Next
from merganser.runtime.run import Run

try:
    from opentelemetry import context, metrics, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as error:
    raise ImportError("merganser.otel needs the `otel` extra of the package") from error

__all__ = ["OpenTelemetry"]

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_LONGEST_ID = 128
_PROPAGATOR = TraceContextTextMapPropagator()


class _Trace(msgspec.Struct):
    traceparent: str
    tracestate: Any = None


class _Params(msgspec.Struct):
    _meta: _Trace | None = None


class _Message(msgspec.Struct):
    params: _Params | None = None


# Unlike `call.params`, this skips the arguments.
_decode = msgspec.json.Decoder(_Message).decode


class OpenTelemetry:
    """Middleware: `mcp.middleware(OpenTelemetry())`. The providers default to the global ones.

    Arguments, results, session ids and error messages (which may quote those) are not recorded.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        scope = "merganser", version("merganser")
        self._tracer = trace.get_tracer(*scope, tracer_provider)
        self._duration = metrics.get_meter(*scope, meter_provider).create_histogram(
            "mcp.server.operation.duration",
            "s",
            "The time from receiving an MCP request to having its result.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    async def __call__(self, call: Call, next: Next) -> dict[str, Any]:
        run = cast(Run, call._run)
        name, labels = _describe(call, run)
        parent, links = _ancestry(run.call.body)
        outcome: dict[str, str] = {}
        started = time.perf_counter()
        with self._tracer.start_as_current_span(
            name,
            parent,
            trace.SpanKind.SERVER,
            labels | _span_only(call, run),
            links,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                result = await next(call)
                if isinstance(result, dict) and result.get("isError") is True:
                    outcome["error.type"] = "tool_error"
                return result
            except asyncio.CancelledError:
                if call.method != "subscriptions/listen":  # That is how a client ends it.
                    outcome["error.type"] = "cancelled"
                raise
            except Exception as error:
                code = str(error.code if isinstance(error, MCPError) else INTERNAL_ERROR)
                outcome = {"error.type": code, "rpc.response.status_code": code}
                raise
            finally:
                if outcome:
                    span.set_attributes(outcome)
                    span.set_status(trace.StatusCode.ERROR)
                self._duration.record(time.perf_counter() - started, labels | outcome)


def _describe(call: Call, run: Run) -> tuple[str, dict[str, str]]:
    """The span's name and the metric's labels. Only names that the server registered get in."""
    method, request, registry = call.method, run.call.request, run.service.registry
    if run.call.route is None:
        namespace, _, action = method.partition("/")
        capability = request.extensions.capabilities.get(namespace)
        if capability is None or action not in capability.handlers:
            method = "_OTHER"
    labels = {"mcp.method.name": method, "mcp.protocol.version": call.ctx.protocol_version}
    if request.over_http:
        labels |= {"network.transport": "tcp", "network.protocol.name": "http"}
    target = ""
    if method == "tools/call":
        labels["gen_ai.operation.name"] = "execute_tool"
        if call.name in registry.tools.items:
            target = labels["gen_ai.tool.name"] = call.name
    elif method == "prompts/get" and call.name in registry.prompts.items:
        target = labels["gen_ai.prompt.name"] = call.name
    return f"{method} {target}".rstrip(), labels


def _span_only(call: Call, run: Run) -> dict[str, str]:
    attributes = {"jsonrpc.request.id": str(call.id)[:_LONGEST_ID]}
    uri = call.name if call.method.startswith("resources/") else None
    if uri and len(uri) <= run.service.limits.uri_length:
        found = run.service.registry.find_resource(uri)
        if found is not None:
            # A template as it was registered, since its variables are arguments.
            attributes["mcp.resource.uri"] = found[0].key
    return attributes


def _ancestry(body: bytes) -> tuple[context.Context | None, list[trace.Link]]:
    """The client's span is the parent. The current one, such as the HTTP server's, is a link."""
    sent = None
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        params = _decode(body).params
        sent = params._meta if params else None
    if sent is None:
        return None, []
    state = sent.tracestate if isinstance(sent.tracestate, str) else ""
    carrier = {"traceparent": sent.traceparent, "tracestate": state}
    parent = _PROPAGATOR.extract(carrier, context.get_current())
    ambient = trace.get_current_span()
    is_link = ambient.get_span_context().is_valid and ambient is not trace.get_current_span(parent)
    return parent, [trace.Link(ambient.get_span_context())] if is_link else []
