cimport cython

from merganser.core.codec cimport Reply
from merganser.core.request cimport Request
from merganser.core.tool cimport CompiledTool


@cython.final
cdef class Call:
    cdef readonly Request request
    cdef readonly bytes body, id_json, tail
    cdef readonly str method, name
    cdef readonly object id, fields, revision, route
    cdef readonly CompiledTool tool
    cdef readonly bint stateless, plain, started
    cdef public object coroutine, awaited, returned, raised

    cdef Reply step(self, context)
    cpdef Reply succeed(self, bytes result)
    cpdef Reply fail(self, error)
