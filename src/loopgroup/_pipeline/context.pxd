cimport cython

from .._socket.connection cimport Connection
from .._socket.reader cimport Reader
from .._socket.receiver cimport Receiver, flag
from .._turn.callbacks cimport call_with_in, get_ident
from .._turn.turn cimport Turn

cdef object _WRITING, order
cdef int _fork_count, _STANDS_ALONE

cdef class Chain

@cython.final
cdef class HandlerContext:
    cdef Chain _chain  # Set once.
    cdef readonly object channel, pipeline, handler, name  # Set once.
    cdef frozenset _overrides  # Set once.
    cdef set _timers  # Loop thread only.
    cdef HandlerContext _previous, _next, _reader, _completer, _writer, _flusher  # Loop thread only.
    cdef readonly flag is_removed
    cdef flag _encodes, _is_catching, _reads_raw, _has_credit
    cdef bint _may_write(self) except -1
    cdef _fire(self, event, tuple args)
    cpdef _pass_read(self, message)
    cpdef _pass_write(self, message)
    cpdef _pass_flush(self, _nothing)
    cpdef _pass_write_and_flush(self, message)
    cdef HandlerContext _before(self, event)
    cpdef _call(self, event, tuple args)
    cpdef _guard(self, fn, tuple args, _nothing)

cdef HandlerContext _backwards(HandlerContext ctx, event)

cdef class Chain(Receiver):
    cdef readonly Connection connection  # Set once.
    cdef public object context, pipeline, raw  # Loop thread only.
    cdef HandlerContext _first, _last, _reader, _completer, _writer, _flusher  # Loop thread only.
    cdef tuple _deferred  # Loop thread only.
    cdef public unsigned long thread_id
    cdef int _forks
    cdef public flag has_sender, has_partial_frame
    cdef readonly flag is_writing, is_finished
    cdef flag _is_entered

    cpdef bint ask(self, fn, argument, int kind) except -1
    cpdef close_future(self)
    cpdef bint is_outbox_empty(self) except -1
    cpdef keep(self, message)
    cpdef bint holds_close(self, close) except -1
    cpdef close_socket(self, _nothing)
    cpdef bint is_forked(self) except -1
    @cython.locals(caller=cython.ulong)
    cpdef bint is_owner(self) except -1
    cpdef require_loop(self, what)
    @cython.final
    cdef bint is_current(self) except -1
    @cython.locals(turn=Turn, was_entered=bint)
    cpdef run(self, fn, argument)
    cpdef perform(self, fn, argument, int kind)
    cpdef run_anywhere(self, fn, argument)
    cpdef fire(self, event, tuple args=*)
    cpdef read(self, data)
    cpdef _read_raw(self, data)
    @cython.locals(ctx=HandlerContext)
    cpdef _resume_deferred(self, _nothing)
    cpdef write(self, message)
    cpdef flush(self, _nothing)
    cpdef _write_and_flush(self, message)
    cpdef perform_send(self, message)
    @cython.locals(had_sender=bint)
    cpdef _send(self, message)
    cpdef pass_close(self, _nothing)
    cpdef _catch(self, HandlerContext ctx, error)
    @cython.final
    cdef HandlerContext _after(self, HandlerContext ctx, event)
    @cython.locals(ctx=HandlerContext, target=HandlerContext, args=tuple)
    cpdef _pass_on(self, tuple passing)
    @cython.final
    cdef _read(self, HandlerContext target, message)
    @cython.final
    cdef _complete(self, HandlerContext target)
    @cython.final
    @cython.locals(was_writing=bint)
    cdef _write(self, HandlerContext target, message)
    @cython.final
    cdef _flush(self, HandlerContext target)
    cdef _close(self, HandlerContext target)
    @cython.locals(was_writing=bint)
    cdef _call_outbound(self, HandlerContext target, event)
    cpdef bint is_empty(self) except -1
    cpdef HandlerContext last(self)
    @cython.locals(ctx=HandlerContext)
    cpdef list contexts(self)
    cpdef insert(self, HandlerContext ctx, HandlerContext after)
    cpdef replace(self, HandlerContext old, HandlerContext new)
    cpdef remove(self, HandlerContext ctx)
    cpdef finish(self)
    @cython.locals(ctx=HandlerContext, timers=list)
    cpdef list timers(self)
    cdef _link(self, HandlerContext earlier, HandlerContext later)
    cdef _unlink(self, HandlerContext ctx)
    cdef _dismiss(self, HandlerContext ctx)
    @cython.locals(ctx=HandlerContext)
    cdef _reroute(self)
