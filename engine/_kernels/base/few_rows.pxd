from libc.stdint cimport int64_t


# Returns a record batch of these rows of each `Column`, followed by their numbers and by an extra word for each row.
# `schema` must have the types of those. Returns None if the rows are too large, or a column has nulls or a rare layout.
cdef object numbered_rows(
    tuple columns, const int64_t* rows, Py_ssize_t count, int64_t first_number, const int64_t* extra, schema
)
