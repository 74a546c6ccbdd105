"""Noticing every file that a recipe imports, opens, lists or asks about, for the cache key.

An audit hook sees Python's `open` and directory listings. It sees neither `os.stat`, nor safetensors' own
`open`, nor the source behind a `.pyc`, so those three are wrapped while a recipe runs.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.reads import Kind, state_of
from tensoracle_cli.network.log import installed_folders, is_users

# A file of one of these names beside a recipe must not take the place of the real module.
_RESERVED = sys.stdlib_module_names | {
    *("tensoracle_cli", "tensorrt", "tensorrt_rtx", "numpy", "ml_dtypes", "safetensors", "onnx", "google"),
    *("cuda", "filelock", "xxhash", "rich", "typer", "jinja2", "markupsafe", "tomli_w"),
}
_SYSTEM = ("/proc/", "/sys/", "/dev/")

_active: "Tracker | None" = None


class Tracker:
    def __init__(self, recipe: Path, already_keyed: Iterable[Path], homes: Iterable[str]) -> None:
        self.observed: dict[tuple[Kind, str], str] = {}
        self.sources: list[str] = []
        self._recipe = recipe.absolute()
        self._keyed = {form for path in already_keyed for form in (os.path.abspath(path), os.path.realpath(path))}
        self._written: set[str] = set()
        self._modules: set[str] = set()
        self._homes = set(homes)
        # A project may hold its virtual environment, and a shipped recipe is inside one.
        self._installed_homes = tuple(home + os.sep for home in self._homes if not is_users(home + os.sep))
        self._inside = threading.local()
        self._cwd = os.getcwd()

    def note(self, kind: Kind, path: Any, *, from_import: bool = False) -> None:
        if isinstance(path, int) or getattr(self._inside, "busy", False):
            return
        self._inside.busy = True  # Hashing the file opens it too.
        try:
            name = os.fsdecode("." if path is None else path)
            name = name if os.getcwd() == self._cwd else os.path.abspath(name)
            is_new = (kind, name) not in self.observed and self._matters(kind, os.path.abspath(name))
            if is_new and (from_import or not _within_an_import()):
                self.observed[kind, name] = state_of(kind, name)
        finally:
            self._inside.busy = False

    def note_write(self, path: Any) -> None:
        """What a recipe writes and reads back is its own scratch."""
        if not isinstance(path, int):
            name = os.fsdecode(path)
            self._written.add(os.path.abspath(name))
            self.observed.pop(("presence", name), None)

    def compile(self, path: str, source: bytes) -> CodeType:
        """Code from the very bytes that are in the key. A .pyc may be stale for a file edited within a second."""
        self.sources.append(source.decode(errors="replace"))
        if path != str(self._recipe):
            self.observed["file", path] = digest.of_bytes(source)
        return compile(source, path, "exec", dont_inherit=True)

    def is_local(self, path: str) -> bool:
        if path.startswith(self._installed_homes):
            return True
        return is_users(path) and not path.startswith(_SYSTEM) and not any(map(path.startswith, _loaded_packages()))

    def _matters(self, kind: Kind, path: str) -> bool:
        if kind != "listing" and (path in self._keyed or path in self._homes):
            return False
        return path not in self._written and self.is_local(path)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """A meta path finder. It notes where a new file would change an import, and guards the reserved names."""
        folder = str(self._recipe.parent)
        if path is None and (name in _RESERVED or name == self._recipe.stem):
            elsewhere = PathFinder.find_spec(name, [entry for entry in sys.path if entry != folder])
            return None if name in sys.builtin_module_names else elsewhere
        if name.partition(".")[0] not in _RESERVED and not _within_an_import(skip_innermost=True):
            self._modules.add(name)
            for parent in [folder] if path is None else path:
                for form in ("{}.py", os.path.join("{}", "__init__.py")):
                    self.note("presence", os.path.join(parent, form.format(name.rpartition(".")[2])), from_import=True)
        return None

    def forget_modules(self) -> None:
        """The next recipe may have helpers of the same names."""
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
        # A package with compiled parts cannot be imported twice.
        compiled = {name.partition(".")[0] for name, file in files.items() if str(file).endswith((".so", ".pyd"))}
        for name, file in files.items():
            is_namespace = name in self._modules and file is None and hasattr(sys.modules[name], "__path__")
            if (("file", file) in self.observed or is_namespace) and name.partition(".")[0] not in compiled:
                del sys.modules[name]

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Also makes the recipe's folder importable, and undoes any change of the working folder."""
        global _active
        installed_folders()
        _install_audit_hook()
        with ExitStack() as stack:
            stack.callback(self.forget_modules)
            stack.callback(os.chdir, self._cwd)
            stack.enter_context(_replaced(sys, "path", [str(self._recipe.parent), *sys.path]))
            stack.enter_context(_replaced(sys, "meta_path", [self, *sys.meta_path]))
            stack.enter_context(_replaced(sys, "path_importer_cache", {}))
            stack.enter_context(_replaced(SourceFileLoader, "get_code", self._get_code(SourceFileLoader.get_code)))
            for module in _safetensors_modules():
                stack.enter_context(_replaced(module, "safe_open", _noting("file", module.safe_open)))
            stack.enter_context(_replaced(os, "stat", _noting("presence", os.stat)))
            _active = self
            try:
                yield
            finally:
                _active = None

    def _get_code(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_code(loader: SourceFileLoader, name: str) -> Any:
            if not self.is_local(os.path.abspath(loader.path)):
                return original(loader, name)
            return self.compile(loader.path, loader.get_data(loader.path))

        return get_code


def _loaded_packages() -> Iterator[str]:
    """Our dependencies count as installed wherever they are, as on PYTHONPATH."""
    for name in _RESERVED - sys.stdlib_module_names - {"tensoracle_cli"}:
        for folder in getattr(sys.modules.get(name), "__dict__", {}).get("__path__", ()):
            yield folder + os.sep


def _within_an_import(*, skip_innermost: bool = False) -> bool:
    """Whether the import system, or an installed package that is being imported, is acting rather than the recipe."""
    frame: FrameType | None = sys._getframe(1)
    while frame and skip_innermost and frame.f_code.co_filename in (__file__, "<frozen importlib._bootstrap>"):
        frame = frame.f_back
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
            return True
        frame = frame.f_back
    return False


def _noting(kind: Kind, function: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("filename", kwargs.get("path"))
        if _active and isinstance(path, str | bytes | os.PathLike):
            _active.note(kind, path)
        return function(*args, **kwargs)

    return noted


def _safetensors_modules() -> list[Any]:
    import safetensors.numpy  # noqa: F401

    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "safetensors"]
    return [module for module in modules if hasattr(module, "safe_open")]


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so there is one, idle between recipes."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _active is None:
            return
        if event == "open" and args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            _active.note_write(args[0])
        elif event == "open":
            _active.note("file", args[0])
        elif event in ("os.listdir", "os.scandir"):
            _active.note("listing", args[0])

    sys.addaudithook(hook)
