"""Noticing every file that a recipe imports, opens, lists or asks about, and whether that is all that it does.

An audit hook sees Python's `open` and directory listings. It sees neither `os.stat`, nor safetensors' own
`open`, nor the source behind a `.pyc`, so those three are wrapped while a recipe runs.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from itertools import chain
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.reads import Kind, Reading, state_of
from tensoracle_cli.errors import TensoracleError
from tensoracle_cli.network.facade import PARSES_FILE
from tensoracle_cli.network.log import installed_folders, is_users
from tensoracle_cli.process import guard
from tensoracle_cli.sources.user_code.purity import doubts

# A file of one of these names beside a recipe must not take the place of the real module.
_RESERVED = sys.stdlib_module_names | {
    *("tensoracle_cli", "tensorrt", "tensorrt_rtx", "numpy", "ml_dtypes", "safetensors", "onnx", "google"),
    *("cuda", "filelock", "xxhash", "rich", "typer", "jinja2", "markupsafe", "tomli_w"),
}
_VOLATILE = ("/proc/", "/sys/")
_OUTSIDE = ("glob.", "os.", "pathlib.", "pickle.", "shutil.", "socket.", "subprocess.", "urllib.")  # Audit events.
_COMMANDS = {"os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "subprocess.Popen": 1}  # Event -> which argument.

_active: "Tracker | None" = None


class Tracker:
    def __init__(self, recipe: Path, already_keyed: Iterable[Path]) -> None:
        self.observed: dict[tuple[Kind, str], str] = {}
        self._recipe = recipe.absolute()
        self._keyed = {str(path.absolute()) for path in already_keyed}
        self.sources: list[bytes] = []
        self.events: list[str] = []  # What it did that is not tracked.
        self.streams: list[str] = []  # The pipes and devices that it has read.
        self._written: set[str] = set()
        self._modules: set[str] = set()
        self._own_modules: set[str] = set()
        self._inside = threading.local()
        self._cwd = os.getcwd()

    def reading(self) -> Reading:
        in_text = (doubt for source in self.sources for doubt in doubts(source, self._own_modules.__contains__))
        # What the recipe wrote is not there to be looked at again.
        kept = {key: state for key, state in self.observed.items() if os.path.abspath(key[1]) not in self._written}
        return Reading(kept, next(chain(in_text, self.events), None))

    def note(self, kind: Kind, path: Any, *, from_import: bool = False) -> None:
        if isinstance(path, int) or not (from_import or self._is_the_recipes()):
            return
        with self.ignoring_files():
            name = os.fsdecode("." if path is None else path)
            name = name if os.getcwd() == self._cwd else os.path.abspath(name)
            if (kind, name) in self.observed or (kind != "listing" and name in self._keyed):
                return
            state = "stream" if os.path.realpath(name).startswith(_VOLATILE) else state_of(kind, name)
            if state == "stream":
                self.events.append("a pipe or a device")
                self.streams.append(os.path.realpath(name))
            else:
                self.observed[kind, name] = state

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if not (event in ("open", PARSES_FILE) or event.startswith(_OUTSIDE)) or not self._is_the_recipes():
            return
        if event != "open":
            self.events.append(event)
        elif args[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(args[0], int):
            self.events.append("a file that it writes")
            self._written.add(os.path.abspath(os.fsdecode(args[0])))
        else:
            self.note("file", args[0])
        if event in ("os.listdir", "os.scandir"):
            self.note("listing", args[0])
        elif event == PARSES_FILE:
            self._note_onnx(Path(args[0]))
        elif event in _COMMANDS:
            _note_arguments(args[_COMMANDS[event]], args[2] if event == "subprocess.Popen" else None)

    def compile(self, path: str, source: bytes) -> CodeType:
        """Code from the very bytes that are recorded. A .pyc may be stale for a file edited within a second."""
        self.sources.append(source)
        if path != str(self._recipe):
            self.observed["file", path] = digest.of_bytes(source)
        return compile(source, path, "exec", dont_inherit=True)

    def _note_onnx(self, path: Path) -> None:
        with self.ignoring_files(), suppress(TensoracleError):  # The parser will say what is wrong with the file.
            from tensoracle_cli.sources.onnx import loading

            external = loading.load(path).external
            self.observed |= {("file", str(each)): state_of("file", str(each)) for each in (path, *external)}

    def _is_the_recipes(self) -> bool:
        return not getattr(self._inside, "busy", False) and not _within_an_import()

    @contextmanager
    def ignoring_files(self) -> Iterator[None]:
        """Track only imports in the block. Hashing a file opens it too."""
        before = getattr(self._inside, "busy", False)
        self._inside.busy = True
        try:
            yield
        finally:
            self._inside.busy = before

    def _is_beside(self, path: str) -> bool:
        """A project may hold its virtual environment, and a shipped recipe is inside one."""
        home = f"{self._recipe.parent}{os.sep}"
        return path.startswith(home) and (is_users(path) or not is_users(home))

    def _is_local(self, path: str) -> bool:
        return self._is_beside(path) or (is_users(path) and not any(map(path.startswith, _loaded_packages())))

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
            is_new = name in self._modules and file and name not in self._own_modules
            if is_new and name.partition(".")[0] in {own.partition(".")[0] for own in self._own_modules}:
                self.events.append(name)  # A compiled part of the user's package.
            is_namespace = name in self._modules and file is None and hasattr(sys.modules[name], "__path__")
            if (("file", file) in self.observed or is_namespace) and name.partition(".")[0] not in compiled:
                del sys.modules[name]

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Track what a recipe reads. This also makes its folder importable, and restores the working folder."""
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
            if not self._is_local(os.path.abspath(loader.path)):
                return original(loader, name)
            if self._is_beside(loader.path):  # Any other was found by way of PYTHONPATH, which may change.
                self._own_modules.add(name)
            return self.compile(loader.path, loader.get_data(loader.path))

        return get_code


def _note_arguments(command: Any, folder: Any) -> None:
    """A child process cannot be watched, but a file that it is given must not become an output."""
    for text in map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command):
        quoted = re.findall(r"""'([^']*)'|"([^"]*)"|([^\s'"<>|;&=]+)""", text)
        for word in (text, *map("".join, quoted)):
            guard.note_read(os.path.join(os.fsdecode(folder or ""), word))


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
        if _active:
            _active.on_event(event, args)

    sys.addaudithook(hook)
