"""Digests of everything that a verdict depends on, so that a stale one is never reused."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes")
"""The packages that count by their versions, not by their files."""

# Read at import, so that it is the source that this process runs.
_OWN_SOURCE = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text("utf-8")
    for path in PACKAGE.rglob("[!.]*.py")
}
_CATALOGUE = ("refgrad.ops.", "refgrad.rules.")


def digest(*parts: Any) -> str:
    """A short hash of values whose `repr` is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


@functools.cache
def own_code(*modules: str) -> str:
    """A digest of refgrad's source. Given catalogue modules, it omits those they never use."""
    used = {name for name in _OWN_SOURCE if not (modules and name.startswith(_CATALOGUE))}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        for found in {name, f"{name}.__init__"} & _OWN_SOURCE.keys() - used:
            used.add(found)
            waiting += _imports(found)
    return digest([(name, _OWN_SOURCE[name]) for name in sorted(used)])


@functools.cache
def _imports(module: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(_OWN_SOURCE[module])):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


def path_digest(path: Path) -> str:
    """A digest of a file's bytes, or of the sizes and dates of an installed package's files."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix != ".pyc" and file.is_file())
        return digest([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    if not (path.is_file() and os.access(path, os.R_OK)):
        return "absent"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class Sources:
    """The files that this process imports, reads or links from now on, as they were at the time.

    Watching finds what reading the source cannot: a late import, a table of constants, or the
    shared library behind a foreign call.
    """

    def __init__(self, files: Iterable[Path], ignored: Path) -> None:
        self._digests = {str(file): path_digest(file) for file in files}
        self._sites = [Path(p) for p in (*site.getsitepackages(), site.getusersitepackages())]
        standard = Path(sysconfig.get_path("stdlib"))
        self._ignored = [PACKAGE, standard, ignored, *map(Path, ("/proc", "/sys", "/dev"))]
        self._linked = _linked_libraries()
        sys.addaudithook(self._hear)

    def digests(self) -> dict[str, str]:
        for library in _linked_libraries() - self._linked:
            self._linked.add(library)
            self._note(library)
        return dict(self._digests)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" or (event == "open" and not arguments[2] & os.O_WRONLY):
            self._note(arguments[0])
        elif event == "import":
            self._note(arguments[1])

    def _note(self, name: Any) -> None:
        source = self._source(name) if isinstance(name, str | bytes | os.PathLike) else None
        if source and str(source) not in self._digests:
            self._digests[str(source)] = ""  # hashing opens the file, and is heard too
            self._digests[str(source)] = path_digest(source)

    def _source(self, name: str | bytes | os.PathLike) -> Path | None:
        path = Path(os.path.abspath(os.fsdecode(name)))
        if path.suffix == ".pyc":
            with contextlib.suppress(ValueError):  # bytecode may be shipped without its source
                path = Path(importlib.util.source_from_cache(str(path)))
        if path.is_dir():
            return None
        for folder in self._sites:
            if path.is_relative_to(folder):
                package = path.relative_to(folder).parts[0]
                known = package in (*LIBRARIES, PACKAGE.name) or package.endswith("-info")
                return None if known else folder / package
        return None if any(map(path.is_relative_to, self._ignored)) else path


def _linked_libraries() -> set[str]:
    """On Linux, the shared libraries in this process, with those that native code has loaded."""
    maps = Path("/proc/self/maps")
    text = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    return set(re.findall(r" (/.*\.so[.\d]*)$", text, re.MULTILINE))
