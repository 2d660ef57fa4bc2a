"""Targets: the functions that a name, a glob or `file.py:name` stands for."""

import contextlib
import fnmatch
import functools
import importlib
import importlib.util
import sys
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from refgrad.core import Rule, rule_of
from refgrad.rules import CATALOGUE
from refgrad.sweeps.mistakes import UsageError, suggestion


@dataclass(frozen=True)
class Target:
    """A function, by a name under which another process can find it too."""

    name: str
    family: str
    folder: Path | None = None  # where a user's `name` is looked for
    file: Path | None = None  # where it was found
    given: Callable[..., Any] | None = None  # a function that only this process has

    @property
    def built_in(self) -> bool:
        return self.folder is None and self.given is None

    @property
    def function(self) -> Callable[..., Any]:
        if self.folder:
            return _load(self.name, self.folder)[1]
        return self.given or CATALOGUE[self.name].function

    @property
    def rule(self) -> Rule | None:
        return rule_of(self.function)

    @property
    def argument(self) -> str:
        """What selects this target alone on a command line in the current folder."""
        source, _, attribute = self.name.rpartition(":")
        if self.file and source.endswith(".py"):
            near = self.file.is_relative_to(Path.cwd())
            path = self.file.relative_to(Path.cwd()) if near else self.file
            return f"{'./' if str(path).startswith('-') else ''}{path.as_posix()}:{attribute}"
        return f"{self.family}.{self.name}" if self.name == self.family else self.name


def find_targets(patterns: Iterable[str], folder: Path | None = None) -> list[Target]:
    """The targets of all `patterns`, each once. Files and modules are looked for in `folder`."""
    folder = (folder or Path.cwd()).resolve()
    found = (target for pattern in patterns for target in _find(pattern.strip(), folder))
    return list(dict.fromkeys(found))


def _find(pattern: str, folder: Path) -> list[Target]:
    if ":" in pattern:
        name = pattern.replace("\\", "/").removeprefix("./")
        source = name.rpartition(":")[0]
        # A module with no file must not pass for part of the catalogue, whose reuse needs no proof.
        file = getattr(_load(name, folder)[0], "__file__", None) or folder / source
        return [Target(name, source, folder, Path(file))]
    if pattern.endswith(".py"):
        raise UsageError(f"name the function too, as in {pattern}:my_function")
    if pattern.endswith(".toml"):
        raise UsageError(f"{pattern} is a config, not a target. Run it with `refgrad sweep`.")
    catalogue = [Target(name, rule.op.family) for name, rule in CATALOGUE.items()]
    glob = pattern.lower()
    matches = [
        target
        for target in catalogue
        if glob == target.family
        or fnmatch.fnmatchcase(
            f"{target.family}.{target.name}" if "." in glob else target.name, glob
        )
    ]
    if not matches:
        known = [*dict.fromkeys(target.family for target in catalogue), *CATALOGUE]
        raise UsageError(f"no op or family matches {pattern!r}. {suggestion(pattern, known)}")
    return matches


def load_module(source: str, folder: Path) -> ModuleType:
    """A file or a module of the user's, looked for in `folder`."""
    path = folder / source
    if source.endswith(".py") and not path.is_file():
        files = (file.name for file in path.parent.glob("*.py"))
        raise UsageError(f"there is no file {str(path)!r}. {suggestion(path.name, files)}")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            is_file = source.endswith(".py")
            return _import_file(path.resolve()) if is_file else _import(source, folder)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # such as `sys.exit`, or pytest's `importorskip`
        raise UsageError(f"importing {source} raised {type(error).__name__}: {error}") from error


@functools.cache
def _load(name: str, folder: Path) -> tuple[ModuleType, Callable[..., Any]]:
    source, _, attribute = name.rpartition(":")
    module = load_module(source, folder)
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            functions = (name for name, value in vars(module).items() if callable(value))
            raise UsageError(f"{source} has no {attribute!r}. {suggestion(part, functions)}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{name} is not a function: its type is {type(found).__name__}")
    return module, found


def _import(module: str, folder: Path) -> ModuleType:
    _search(folder)
    return importlib.import_module(module)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
    if root != path.parent:
        return _import(".".join(path.relative_to(root).with_suffix("").parts), root)
    _search(root)
    # Files in two folders may share a name, with each other or with an installed module.
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
