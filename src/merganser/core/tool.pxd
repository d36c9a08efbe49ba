cdef class CompiledTool:
    cdef public object function, decode, recover, mirrors
    cdef public frozenset scopes
    cdef public str context_parameter
    cdef public bint plain, is_async, threaded, is_method, needs_run
    cdef public object exact, check, trim, explain
    cdef public bint has_schema, wraps
    cdef public tuple content_types

    cdef object decoded(self, raw)
    cdef object invoke(self, raw, view, context)
    cdef tuple render_pieces(self, value, revision, bytes tail)
    cpdef bytes checked_json(self, value)
    cdef bytes trimmed(self, bytes json, value)
    cdef bint is_content(self, value) except -1
