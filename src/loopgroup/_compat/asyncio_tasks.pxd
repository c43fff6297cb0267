cpdef awaited_future(task)
cpdef bint has_cancellation_queued(task) except -1
