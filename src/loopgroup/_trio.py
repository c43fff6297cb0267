"""trio, imported when something first needs it, so that a program on asyncio does not pay for it.

Use this module in trio's place: `from .. import _trio as trio`.
"""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ._locks import global_lock

F = TypeVar("F", bound=Callable[..., Any])

_lock = global_lock()
# Any thread, holding _lock. None once trio is in use.
_to_protect: list[Callable[..., Any]] | None = []


def exception_types(*names: str) -> tuple[type[BaseException], ...]:
    """For `except` and isinstance(). Before trio is imported, nothing can have raised them."""
    if (module := sys.modules.get("trio")) is None:
        return ()
    return tuple([getattr(module, name) for name in names if hasattr(module, name)])


def enable_ki_protection(fn: F) -> F:
    """trio's own, which marks the function's code, and so can wait until trio is in use."""
    with _lock:
        if _to_protect is not None:
            _to_protect.append(fn)
            return fn
    sys.modules["trio"].lowlevel.enable_ki_protection(fn)
    return fn


def _import() -> Any:
    global _to_protect
    module = importlib.import_module("trio")
    with _lock:
        for fn in _to_protect or ():
            module.lowlevel.enable_ki_protection(fn)
        _to_protect = None
    return module


if TYPE_CHECKING:
    from trio import RunFinishedError as RunFinishedError
    from trio import from_thread as from_thread
    from trio import lowlevel as lowlevel
else:

    def __getattr__(name):
        if name.startswith("_"):  # Some tools probe everything in sys.modules.
            raise AttributeError(name)
        value = globals()[name] = getattr(_import(), name)
        return value
