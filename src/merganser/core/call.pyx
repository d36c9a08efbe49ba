"""A decoded message, and the shortest way through a tool that needs nothing but its arguments."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF

from merganser.core.codec cimport Reply, error_reply, result_reply


cdef extern from "Python.h":
    enum:
        PYGEN_RETURN
        PYGEN_ERROR
    int PyIter_Send(object coroutine, object value, PyObject** outcome) except PYGEN_ERROR


@cython.final
cdef class Call:
    """A request; a notification if `id_json` is None; the answer to an ask if `method` is None."""

    def start_on_loop(self):
        """Take a plain tool's first step, in the caller's task. See `step`."""
        return self.step() if self.plain and not self.tool.threaded else None

    def start_on_thread(self):
        """Run a plain `def` tool on the caller's thread. See `step`."""
        return self.step() if self.plain and not self.tool.is_async else None

    cdef Reply step(self):
        # Only success is finished here. Whatever else happens is left on the call for the
        # runtime, which must go on from there in this same task before it awaits anything.
        cdef PyObject* outcome = NULL
        cdef int state
        cdef bytes result
        self.started = True
        try:
            value = self.tool.function(**self.tool.read_arguments(self.fields.arguments))
            if self.tool.is_async:
                coroutine = value
                state = PyIter_Send(coroutine, None, &outcome)
                value = <object>outcome
                Py_DECREF(value)
                if state != PYGEN_RETURN:
                    self.coroutine = coroutine
                    self.awaited = value
                    return None
            result = self.tool.render(value, self.revision, self.tail)
        except BaseException as error:
            self.raised = error
            return None
        if result is None:
            self.returned = value
            return None
        return result_reply(self.id_json, result)

    cpdef Reply succeed(self, bytes result):
        return result_reply(self.id_json, result)

    cpdef Reply fail(self, error):
        return error_reply(error, self.id_json, self.stateless)
