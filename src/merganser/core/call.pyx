"""A decoded message, and the shortest way through a plain tool call: one with no timeout, task,
middleware or request state, whose caller has the scopes."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF

from merganser.core.codec cimport Reply, error_reply, result_reply
from merganser.core.tool cimport CompiledTool


cdef extern from "Python.h":
    enum:
        PYGEN_RETURN
        PYGEN_ERROR
    int PyIter_Send(object coroutine, object value, PyObject** outcome) except PYGEN_ERROR


@cython.final
@cython.freelist(8)
cdef class Call:
    """A request; a notification if `id_json` is None; the answer to an ask if `method` is None."""

    def start_on_loop(self):
        """Take a plain tool's first step, in the caller's task. See `step`."""
        if not self.plain or self.tool.threaded or self.tool.needs_run:
            return None
        return self.step(None)

    def start_in_run(self, context):
        """The same, for a tool that takes a Context or is a view's method."""
        return self.step(context) if self.plain and not self.tool.threaded else None

    def start_on_thread(self):
        """Run a plain `def` tool on the caller's thread. See `step`."""
        if not self.plain or self.tool.is_async or self.tool.needs_run:
            return None
        return self.step(None)

    cdef Reply step(self, context):
        # Only success is finished here. Whatever else happens is left on the call for the
        # runtime, which must go on from there in this same task before it awaits anything.
        cdef PyObject* outcome = NULL
        cdef int state
        cdef tuple result = None
        cdef CompiledTool tool = self.tool
        self.started = True
        try:
            value = tool.invoke(self.fields.arguments, self.request.view, context)
            if tool.is_async:
                coroutine = value
                state = PyIter_Send(coroutine, None, &outcome)
                value = <object>outcome
                Py_DECREF(value)
                if state != PYGEN_RETURN:
                    self.coroutine = coroutine
                    self.awaited = value
                    return None
            # In a view, a list may be content blocks written as dicts.
            if not (tool.is_method and type(value) is list):
                result = tool.render_pieces(value, self.revision, self.tail)
        except BaseException as error:
            self.raised = error
            return None
        if result is None:
            self.returned = value
            return None
        return result_reply(self.id_json, result)

    cpdef Reply succeed(self, bytes result):
        return result_reply(self.id_json, (result,))

    cpdef Reply fail(self, error):
        return error_reply(error, self.id_json, self.stateless)
