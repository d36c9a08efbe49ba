"""The hot half of a tool: arguments in, result out."""

from cpython.object cimport PyObject, PyObject_Call
from cpython.sequence cimport PySequence_Fast_ITEMS

from msgspec import ValidationError
from msgspec.structs import asdict, astuple

from merganser.errors import ResultError

from merganser.core.codec cimport encode, quote


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** values, size_t positional, object names)


cdef object struct_to_dict = asdict
cdef object struct_to_tuple = astuple
cdef bytes TEXT_BLOCK = b'{"content":[{"type":"text","text":'


cdef inline dict as_dict(arguments):
    return <dict>arguments if type(arguments) is dict else struct_to_dict(arguments)


cdef class CompiledTool:
    """handlers.tools.Tool fills in the attributes at registration."""

    def read_arguments(self, raw):
        return as_dict(self.decoded(raw))

    cdef object decoded(self, raw):
        """A Struct or a dict."""
        try:
            return self.decode(raw)
        except Exception:
            pass
        return self.recover(raw)

    cdef object invoke(self, raw, view, context):
        arguments = self.decoded(raw)
        if not self.needs_run and type(arguments) is not dict:
            # Keyword arguments, without a dict built only to be taken apart.
            values, names = struct_to_tuple(arguments), arguments.__struct_fields__
            return PyObject_Vectorcall(self.function, PySequence_Fast_ITEMS(values), 0, names)
        cdef dict keywords = as_dict(arguments)
        if self.context_parameter is not None:
            keywords[self.context_parameter] = context
        return PyObject_Call(self.function, (view,) if self.is_method else (), keywords)

    def render(self, value, revision, bytes tail):
        """The result for text or a JSON value; None for content, which Python presents."""
        pieces = self.render_pieces(value, revision, tail)
        return None if pieces is None else b"".join(pieces)

    cdef tuple render_pieces(self, value, revision, bytes tail):
        if self.is_content(value):
            return None
        cdef bytes json = self.checked_json(value)
        if isinstance(value, str) and not self.has_schema:
            return TEXT_BLOCK, json, b"}]", tail
        if not revision.structured_content:
            return TEXT_BLOCK, quote(json), b"}]", tail
        cdef bint is_object = not self.wraps if self.has_schema else json[0] == c"{"
        if is_object or revision.any_structured_value:
            return TEXT_BLOCK, quote(json), b'}],"structuredContent":', json, tail
        return TEXT_BLOCK, quote(json), b'}],"structuredContent":{"result":', json, b"}", tail

    cpdef bytes checked_json(self, value):
        cdef bytes json
        try:
            json = encode(value)
        except (TypeError, RecursionError) as error:
            raise ResultError(f"it cannot be encoded as JSON: {error}") from error
        if self.check is not None and type(value) is not self.exact:
            try:
                self.check(json)
            except ValidationError:
                return self.trimmed(json, value)
        return json

    cdef bytes trimmed(self, bytes json, value):
        try:
            if self.trim is not None:
                json = self.trim(json)
            self.check(json)
        except ValidationError as error:
            raise ResultError(self.explain(value, error)) from None
        return json

    cdef bint is_content(self, value) except -1:
        kind = type(value)
        if kind is int or kind is str or kind is dict:
            return False
        if kind is not list and kind is not tuple:
            return isinstance(value, self.content_types)
        kind = None
        for item in value:
            if type(item) is not kind:
                kind = type(item)
                if isinstance(item, self.content_types):
                    return True
        return False
