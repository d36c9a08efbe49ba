"""FastMCP's resources, templates and their results."""

import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import Field

from merganser.compat.fastmcp import signatures
from merganser.compat.fastmcp.component import Component, marked
from merganser.compat.fastmcp.configuration import PEER
from merganser.compat.fastmcp.tools import asking
from merganser.compat.shared import components, wire
from merganser.compat.shared.callee import Callee
from merganser.compat.shared.errors import ValidationError
from merganser.compat.shared.wire import Json, given
from merganser.protocol import apps


class ResourceContent:
    """One part of a resource. What is neither text nor bytes is sent as JSON."""

    def __init__(self, content: Any, mime_type: str | None = None, meta: Any = None) -> None:
        if isinstance(content, bytes):
            usual = "application/octet-stream"
        elif isinstance(content, str):
            usual = "text/plain"
        else:
            content, usual = wire.json_text(content), "application/json"
        self.content, self.mime_type, self.meta = content, mime_type or usual, meta


class ResourceResult:
    """A resource's whole result. It can be read as the list of its parts, as in 2.x."""

    input_required: Any = None

    def __init__(
        self,
        contents: Any,
        meta: Any = None,
        *,
        ttl_ms: int | None = None,
        cache_scope: str | None = None,
    ) -> None:
        parts = contents if isinstance(contents, list) else [contents]
        self.contents = [p if hasattr(p, "mime_type") else ResourceContent(p) for p in parts]
        self.meta, self.ttl_ms, self.cache_scope = meta, ttl_ms, cache_scope

    def __iter__(self) -> Iterator[ResourceContent]:
        return iter(self.contents)

    def __getitem__(self, position: int) -> Any:
        return self.contents[position]

    def __len__(self) -> int:
        return len(self.contents)

    def as_json(self, uri: str) -> Json:
        parts = [wire.resource_contents(uri, p.content, p.mime_type, p.meta) for p in self.contents]
        return given(
            contents=parts, _meta=self.meta, ttlMs=self.ttl_ms, cacheScope=self.cache_scope
        )


def result_of(source: Any, value: Any) -> ResourceResult:
    """What a resource or a template has returned, as a result."""
    if isinstance(value, ResourceResult):
        return value
    if wire.asks_for_input(value):
        return asking(ResourceResult([]), value)
    if isinstance(value, list) and value and isinstance(value[0], ResourceContent):
        return ResourceResult(value)
    mime_type = source and source.mime_type
    if not isinstance(value, str | bytes):
        if PEER.major == 3 and source.kind == "template":
            mime_type = "application/json"
        is_plain = PEER.major >= 3 and isinstance(value, dict | list | tuple)
        value = json.dumps(value) if is_plain else wire.json_text(value)
    meta = source.meta if PEER.major >= 3 else None
    return ResourceResult([ResourceContent(value, mime_type, meta)])


def _prepared(fn: Any, uri: str, keywords: Json) -> Callee:
    callee = Callee(fn)
    if keywords.get("description") is None and callee.doc:
        keywords["description"] = inspect.cleandoc(callee.doc)
    if uri.lower().startswith("ui://") and PEER.major >= 3:
        keywords["mime_type"] = keywords.get("mime_type") or apps.MIME_TYPE
    return callee


class Resource(Component, components.BaseResource):
    """A resource. Make one with `from_function`, or write a subclass with `async def read`."""

    name: str = ""

    @classmethod
    def from_function(
        cls, fn: Callable[..., Any], uri: Any, name: str | None = None, **keywords: Any
    ) -> "FunctionResource":
        callee = _prepared(fn, str(uri), keywords)
        return FunctionResource(uri=uri, **FunctionResource._fields(fn, callee, name, keywords))

    def to_mcp_resource(self, **overrides: Any) -> Any:
        return wire.typed("Resource", self.listing() | {"_meta": self.get_meta()} | overrides)


class FunctionResource(Resource):
    """A resource whose function is called for each read."""

    fn: Callable[..., Any] = Field(exclude=True)

    async def read(self) -> Any:
        self.callee = self.callee or Callee(self.fn)
        value = await self.callee({}, PEER.uses_threads, None, self.fn)
        return await value.read() if isinstance(value, Resource) else value


class ResourceTemplate(Component, components.BaseTemplate):
    """A function as a family of resources. Make one with `from_function`."""

    fn: Any = Field(default=None, exclude=True)
    parameters: Json = Field(default_factory=dict)

    @classmethod
    def from_function(
        cls, fn: Callable[..., Any], uri_template: str, name: str | None = None, **keywords: Any
    ) -> "ResourceTemplate":
        callee = _prepared(fn, uri_template, keywords)
        adapter = signatures.arguments_adapter(callee, "resource templates")
        callee.validator, schema = adapter.validator, signatures.input_schema(adapter, {})
        fields = cls._fields(fn, callee, name, keywords)
        made = cls(uri_template=uri_template, parameters=schema, **fields)
        variables, required = set(made.variables), set(schema.get("required", ()))
        takes_any = any(found.kind is found.VAR_KEYWORD for found in callee.parameters)
        if not (variables and required <= variables):
            raise ValueError(f"{uri_template!r} must have a variable for each of {required}")
        if not takes_any and (unknown := variables - {found.name for found in callee.parameters}):
            raise ValueError(f"{uri_template!r}: the function has no parameter {min(unknown)!r}")
        return made

    def _check_numbers(self, arguments: Json) -> None:
        for parameter in self.callee.parameters:
            if (kind := parameter.annotation) in (int, float) and parameter.name in arguments:
                try:
                    kind(text := arguments[parameter.name])
                except ValueError:
                    if PEER.major < 4:
                        raise
                    reason = f"Invalid {kind.__name__} value for {parameter.name}: {text!r}"
                    raise ValidationError(reason) from None

    async def read(self, arguments: Json) -> Any:
        if PEER.major >= 3:
            self._check_numbers(arguments)
        values = self.callee.validator.validate_python(arguments)
        value = await self.callee(values, PEER.uses_threads, None, self.fn)
        return await value.read() if isinstance(value, Resource) else value

    def to_mcp_template(self, **overrides: Any) -> Any:
        listed = self.listing() | {"_meta": self.get_meta()} | overrides
        return wire.typed("ResourceTemplate", listed)


def from_uri(fn: Any, uri: str, **keywords: Any) -> Resource | ResourceTemplate:
    if "{" in uri or Callee(fn).parameters:
        return ResourceTemplate.from_function(fn, uri, **keywords)
    keywords.pop("security", None)
    return Resource.from_function(fn, uri, **keywords)


def resource(uri: str, **keywords: Any) -> Any:
    """Mark a function or method as a resource, for `add_resource` to register later."""
    return marked(None, keywords | {"uri": uri}, from_uri)


class TextResource(components.Text, Resource):
    """Fixed text."""


class BinaryResource(components.Binary, Resource):
    """Fixed bytes."""


class FileResource(components.LocalFile, Resource):
    """A file, read anew each time."""


class DirectoryResource(components.Directory, Resource):
    """The names of a directory's files."""


class HttpResource(components.Download, Resource):
    """What a URL gives, fetched anew each time."""
