"""A copy of the app's own modules for each loop, over libraries that stay shared.

Code in a copy has its own `__import__`, so its import statements find that copy from any
thread. Libraries look modules up by name instead: to resolve an annotation, to unpickle, to
load a plugin. For them `sys.modules` holds a stand-in, which answers for the caller's copy.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import contextvars
import copy
import importlib
import importlib.abc
import importlib.util
import sys
import sysconfig
import threading
from collections.abc import Awaitable, Hashable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import FrameType, ModuleType

from .._loop.current import LoopLocal
from .._loop.this_thread import this_thread
from ._hop import App, Message, Receive, Send

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# Tools read these from everything in sys.modules, which must not import anything.
_DESCRIPTIVE = {"__class__", "__file__", "__loader__", "__name__", "__package__", "__path__"}


class AppModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """While installed, each loop that imports a module under `folder` gets its own. Any thread."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder).resolve()
        self._standard_library = Path(sysconfig.get_path("stdlib")).resolve()
        self._of_loop = LoopLocal(self._add_copy)
        self._lock = threading.Lock()
        self._first = _Copy(self)  # Also what a thread sees that nothing ties to a loop.
        self._inherited = contextvars.ContextVar("copy", default=self._first)
        self._unclaimed = [self._first]  # Holding _lock.

    @contextlib.contextmanager
    def installed(self) -> Iterator[AppModules]:
        sys.meta_path.insert(0, self)
        try:
            yield self
        finally:
            sys.meta_path.remove(self)

    def passing_to_threads(self, app: App) -> App:
        """Wrap `app`, so that a thread that inherits the context of a call sees that call's copy.

        A process pool pickles on such threads, where none of the app's code is calling.
        """

        def call(scope: Message, receive: Receive, send: Send) -> Awaitable[None]:
            self._inherited.set(self._of_loop.get())
            return app(scope, receive, send)

        return call

    def _add_copy(self) -> _Copy:
        with self._lock:
            return self._unclaimed.pop() if self._unclaimed else _Copy(self)

    def current(self, *, may_wait: bool) -> _Copy:
        """That of the nearest caller in the app's code, of this thread's loop, or of its context.

        A worker thread has to wait to ask its loop, which may be waiting for an import lock.
        """
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if isinstance(frame.f_builtins, _Builtins):
                return frame.f_builtins.owner
            frame = frame.f_back
        if may_wait or this_thread.loop is not None:
            with contextlib.suppress(RuntimeError):
                return self._of_loop.get()
        return self._inherited.get()

    def own_spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """How to load `name`, if it is one of the app's own modules."""
        package = name.rpartition(".")[0]
        if (name in sys.modules and not is_copied(name)) or (package and not is_copied(package)):
            return None
        found = (each.find_spec(name, path) for each in sys.meta_path if each is not self)
        spec = next(filter(None, found), None)
        if spec is None:
            return None
        if isinstance(spec.loader, SourceFileLoader | SourcelessFileLoader):
            places = [spec.loader.path]
        elif spec.origin is None:  # A namespace package.
            places = list(spec.submodule_search_locations or ())
        else:
            return None  # An extension module has one state for the whole process.
        return spec if places and all(map(self._is_own, places)) else None

    def _is_own(self, place: str) -> bool:
        path = Path(place).parent.resolve()
        return (
            path.is_relative_to(self.folder)
            and not path.is_relative_to(self._standard_library)
            and _LIBRARY_FOLDERS.isdisjoint(path.parts)
        )

    # ---- For imports that begin outside the app's code ----

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (spec := self.own_spec(name, path)) is None:
            return None
        ours = copy.copy(spec)
        ours.loader, ours.loader_state = self, spec
        return ours

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns whatever this leaves in sys.modules.
        assert module.__spec__ is not None
        sys.modules[module.__name__] = _StandIn(self, module.__spec__.loader_state)
        self.current(may_wait=False).load(module.__name__)


class _Builtins(dict[str, object]):
    def __init__(self, owner: _Copy) -> None:
        super().__init__(vars(builtins), __import__=owner.run_import)
        self.owner = owner

    def __missing__(self, name: str) -> object:
        return vars(builtins)[name]  # One that was added since, such as gettext's `_`.


class _Copy:
    """One loop's modules. Any thread: the loop's worker threads import too."""

    def __init__(self, app: AppModules) -> None:
        self._app = app
        self._builtins = _Builtins(self)
        self._lock = threading.RLock()
        # Written holding _lock. Modules that are still running are only for the lock's holder.
        self._finished: dict[str, ModuleType] = {}
        self._running: dict[str, ModuleType] = {}
        # Holding _lock.
        self._names: dict[Hashable, Hashable] = {}
        self._named_at: collections.Counter[Hashable] = collections.Counter()

    def name(self, thing: Hashable, place: Hashable) -> Hashable:
        """Where this copy first showed `thing`, and how many others it had shown there."""
        with self._lock:
            if thing not in self._names:
                self._named_at[place] += 1
                self._names[thing] = (place, self._named_at[place])
            return self._names[thing]

    def peek(self, name: str) -> ModuleType | None:
        return self._running.get(name) or self._finished.get(name)

    def load(self, name: str) -> ModuleType:
        """This copy's module of that name, or the shared one if it is a library's."""
        if (module := self._finished.get(name)) is not None:
            return module
        parent_name, _, child = name.rpartition(".")
        parent = self.load(parent_name) if parent_name else None
        spec = None
        if parent is None or (self.peek(parent_name) is parent and hasattr(parent, "__path__")):
            spec = self._app.own_spec(name, None if parent is None else parent.__path__)
        if spec is None:
            module = importlib.import_module(name)
            if parent is not None and self.peek(parent_name) is parent:
                setattr(parent, child, module)
            return module
        with self._lock:
            if (module := self.peek(name)) is None:
                module = self._run(spec)
                if parent is not None:
                    setattr(parent, child, module)
                self._finished[name] = module
            return module

    def _run(self, spec: ModuleSpec) -> ModuleType:
        module = self._running[spec.name] = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = self._builtins
        stand_in = sys.modules.setdefault(spec.name, _StandIn(self._app, spec))
        try:
            assert spec.loader is not None
            spec.loader.exec_module(module)
            # A module may put another object in its place.
            left = sys.modules.get(spec.name, stand_in)
            return module if type(left) is _StandIn else left
        finally:
            sys.modules[spec.name] = stand_in
            del self._running[spec.name]

    def run_import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            package = str((globals or {}).get("__package__") or "")
            name = importlib.util.resolve_name("." * level + name, package)
        top_name = name.partition(".")[0]
        if top_name not in self._finished and self.load(top_name) is not self.peek(top_name):
            return builtins.__import__(name, globals, locals, fromlist or (), 0)
        module = self.load(name)
        if not fromlist:
            return self.load(top_name)
        if hasattr(module, "__path__"):
            for child in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
                self._load_if_submodule(module, child)
        return module

    def _load_if_submodule(self, package: ModuleType, child: str) -> None:
        if not hasattr(package, child):
            name = f"{package.__name__}.{child}"
            try:
                # Bound now, or in a circular import the statement would take the stand-in.
                setattr(package, child, self.load(name))
            except ModuleNotFoundError as missing:
                if missing.name != name:
                    raise


class _StandIn(ModuleType):
    """What `sys.modules` holds for one of the app's modules."""

    def __init__(self, app: AppModules, spec: ModuleSpec) -> None:
        super().__init__(spec.name)
        object.__setattr__(self, "source", (app, importlib.util.module_from_spec(spec)))

    def __getattribute__(self, attribute: str) -> object:
        return getattr(_module_behind(self, must_load=attribute not in _DESCRIPTIVE), attribute)

    def __setattr__(self, attribute: str, value: object) -> None:
        # The import system binds what it finds in sys.modules to the package.
        real = _module_behind(value) if isinstance(value, _StandIn) else value
        setattr(_module_behind(self), attribute, real)

    def __delattr__(self, attribute: str) -> None:
        delattr(_module_behind(self), attribute)


def _module_behind(stand_in: _StandIn, must_load: bool = True) -> ModuleType:
    source: tuple[AppModules, ModuleType] = object.__getattribute__(stand_in, "source")
    app, empty = source
    if must_load:
        return app.current(may_wait=True).load(empty.__name__)
    return app.current(may_wait=False).peek(empty.__name__) or empty


def is_copied(module_name: str) -> bool:
    return type(sys.modules.get(module_name)) is _StandIn


def same_in_every_copy(thing: Hashable, caller: FrameType) -> Hashable:
    """A key for `thing`, which its twin in each other copy of the calling code also gets."""
    if not isinstance(caller.f_builtins, _Builtins):
        return thing
    return caller.f_builtins.owner.name(thing, (caller.f_code.co_filename, caller.f_lineno))
