from cpython.object cimport Py_TYPE


cdef inline object read(field, struct):
    """`field` is the attribute of the Struct's class. This is a third of the work of `getattr`."""
    return Py_TYPE(field).tp_descr_get(field, struct, None)
