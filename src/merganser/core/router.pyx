"""From a request's bytes to a finished reply, or to a decoded call that has not started."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer

import msgspec

from merganser import errors
from merganser.errors import MCPError, RefusalError
from merganser.protocol import envelope, mirrors, revisions

from merganser.core.call cimport Call
from merganser.core.codec cimport encode, error_reply, exceeds_depth
from merganser.core.fields cimport read
from merganser.core.request cimport Request
from merganser.core.tool cimport CompiledTool


cdef object decode_envelope = envelope.decode
cdef object NO_PARAMS = envelope.Params()
cdef object ABSENT = msgspec.UNSET
cdef dict REVISIONS = revisions.REVISIONS
cdef dict STATELESS = {version: REVISIONS[version] for version in revisions.STATELESS_VERSIONS}
cdef frozenset LOG_LEVELS = frozenset(envelope.LOG_LEVELS)

cdef object JSONRPC = envelope.Envelope.jsonrpc
cdef object ID = envelope.Envelope.id
cdef object METHOD = envelope.Envelope.method
cdef object PARAMS = envelope.Envelope.params
cdef object META = envelope.Params.meta
cdef object REQUEST_STATE = envelope.Params.requestState
cdef object VERSION = envelope.Meta.version
cdef object CAPABILITIES = envelope.Meta.capabilities
cdef object LOG_LEVEL = envelope.Meta.log_level


@cython.final
cdef class Route:
    """One row of the method table.

    `name_field` is the parameter that Mcp-Name mirrors. `page(revision, cursor)` gives a
    pre-encoded result. `handler` is for the runtime; the router never calls it.
    """

    cdef readonly object handler, page
    cdef readonly str name_field
    cdef readonly dict tools
    cdef object name_reader

    def __init__(self, handler, *, str name_field=None, page=None, dict tools=None):
        self.handler = handler
        self.name_field = name_field
        self.name_reader = name_field and getattr(envelope.Params, name_field)
        self.page = page
        self.tools = tools


cdef bint is_object(raw) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(raw, &view, PyBUF_SIMPLE)
    cdef bint found = view.len > 0 and (<const char*>view.buf)[0] == c"{"
    PyBuffer_Release(&view)
    return found


@cython.final
cdef class Router:
    """The tables are shared with their owner, who may change them between requests."""

    cdef dict stateless_routes, session_routes
    cdef bytes stateless_tail
    cdef size_t max_depth, max_batch

    def __init__(self, dict stateless_routes, dict session_routes, bytes stateless_tail, limits):
        self.stateless_routes = stateless_routes
        self.session_routes = session_routes
        self.stateless_tail = stateless_tail
        self.max_depth = limits.depth
        self.max_batch = limits.batch_length

    def route(self, bytes body not None, Request request not None):
        """A Reply, a Call, or for a batch the list of its messages."""
        cdef Call call = Call.__new__(Call)
        call.request = request
        call.body = body
        call.stateless = True
        try:
            if exceeds_depth(body, self.max_depth):
                raise RefusalError(
                    400, f"The JSON nests deeper than {self.max_depth} levels (Limits.depth)"
                )
            try:
                message = decode_envelope(body)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return self.look_again(call)
            self.read_envelope(call, message)
            if call.id_json is None or call.method is None:
                return self.one_way(call)
            self.choose_revision(call)
            return self.look_up(call)
        except MCPError as error:
            return error_reply(error, call.id_json, call.stateless)

    cdef look_again(self, Call call):
        repaired = envelope.repair(call.body)
        if repaired != call.body:
            return self.route(repaired, call.request)
        batch = envelope.split_batch(call.body, self.max_batch + 1)
        if batch is None:
            request_id, error = envelope.diagnose(call.body)
            return error_reply(error, None if request_id is None else encode(request_id))
        session = call.request.session
        if session is None or not session.revision.batches:
            raise RefusalError(400, "This protocol revision has no batches: send one message")
        if not 0 < <size_t>len(batch) <= self.max_batch:
            raise RefusalError(
                413 if batch else 400,
                f"A batch holds 1 to {self.max_batch} messages (Limits.batch_length)",
            )
        return batch

    cdef int read_envelope(self, Call call, message) except -1:
        request_id = read(ID, message)
        method = read(METHOD, message)
        if request_id is not ABSENT and (request_id is not None or method is not None):
            if type(request_id) is not int and type(request_id) is not str:
                request_id = envelope.whole_number_id(request_id)
            call.id = request_id
            call.id_json = encode(request_id)
        if read(JSONRPC, message) != "2.0":
            raise MCPError(errors.INVALID_REQUEST, 'The message must have "jsonrpc": "2.0"')
        if type(method) is str:
            call.method = <str>method
        elif method is not None or not (len(message.result) or len(message.error)):
            raise MCPError(errors.INVALID_REQUEST, 'The message must have a "method" string')
        params = read(PARAMS, message)
        call.fields = NO_PARAMS if params is None else params
        return 0

    cdef Call one_way(self, Call call):
        """A notification or an answer names no revision: it has its session's, or the newest."""
        session = call.request.session
        named = call.request.mcp_method
        if session is None and None not in (named, call.method) and named != call.method:
            raise mirrors.mismatch("Mcp-Method", named, call.method)
        call.stateless = session is None
        call.revision = revisions.NEWEST if session is None else session.revision
        return call

    cdef int choose_revision(self, Call call) except -1:
        cdef Request request = call.request
        meta = read(META, call.fields)
        version = None if meta is None else read(VERSION, meta)
        revision = STATELESS.get(version)
        if revision is None:
            if request.session is not None and (version is None or version in REVISIONS):
                call.revision = request.session.revision
            else:
                call.revision = revisions.before_session(call.method, version, request)
            call.stateless = False
            call.tail = b"}"
            return 0

        if request.over_http:
            if request.version != version:
                raise mirrors.mismatch("MCP-Protocol-Version", request.version, version)
            if request.mcp_method != call.method:
                raise mirrors.mismatch("Mcp-Method", request.mcp_method, call.method)
        if not is_object(read(CAPABILITIES, meta)):
            raise envelope.bad_metadata("clientCapabilities", "an object")
        log_level = read(LOG_LEVEL, meta)
        if log_level is not None and log_level not in LOG_LEVELS:
            raise envelope.bad_metadata("logLevel", f"one of {', '.join(envelope.LOG_LEVELS)}")
        call.revision = revision
        call.tail = self.stateless_tail
        return 0

    cdef look_up(self, Call call):
        cdef Request request = call.request
        cdef dict routes = self.stateless_routes if call.stateless else self.session_routes
        cdef Route route = routes.get(call.method)
        # Middleware and hooks must see every request, so with them nothing is finished here.
        cdef bint intercepted = request.extensions is not None and request.extensions.intercepts
        cdef bint mirrored = call.stateless and request.over_http
        if route is None:
            if request.extensions is None:
                raise revisions.unknown_method(call.method, request)
            return call
        call.route = route
        if route.page is not None and not intercepted:
            return call.succeed(route.page(call.revision, call.fields.cursor))
        if route.name_field is None:
            return call

        name = read(route.name_reader, call.fields)
        if type(name) is not str:
            raise MCPError(errors.INVALID_PARAMS, f'params needs a "{route.name_field}" string')
        call.name = <str>name
        if mirrored and not is_plain_mirror(request.mcp_name, call.name):
            mirrors.check_name(request.mcp_name, call.name)

        cdef CompiledTool tool = None if route.tools is None else route.tools.get(name)
        if tool is None:
            return call
        call.tool = tool
        if mirrored and tool.mirrors:
            mirrors.check_parameters(tool.mirrors, call.fields.arguments, request.headers)
        call.plain = (
            tool.plain
            and not intercepted
            and read(REQUEST_STATE, call.fields) is None
            and (not tool.scopes or request.auth is not None and tool.scopes <= request.auth.scopes)
        )
        return call


cdef inline bint is_plain_mirror(str header, str value) except -1:
    """The usual case. Anything else is judged by `mirrors.check_name`."""
    cdef Py_UCS4 character
    if header != value:
        return False
    for character in value:
        if not " " <= character <= "~" or character == "=":
            return False
    return True
