"""Digests of refgrad's source, of files and of settings."""

import ast
import functools
import hashlib
import importlib.util
import os
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[2]
SETTINGS = ("JAX_", "XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE", "PYTHONPATH")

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
    return digest([(name, _OWN_SOURCE[name]) for name in sorted(covered(*modules))])


def covered(*modules: str) -> set[str]:
    used = {name for name in _OWN_SOURCE if not (modules and name.startswith(_CATALOGUE))}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        for found in {name, f"{name}.__init__"} & _OWN_SOURCE.keys() - used:
            used.add(found)
            waiting += _imports(found)
    # A package runs before any module in it, though nothing imports it by name.
    return used | {name for name in _OWN_SOURCE if name.endswith(".__init__")}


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


def file_digest(path: Path) -> str:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return "absent"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def settings() -> list[tuple[str, str]]:
    """The environment variables that JAX and its compilers read."""
    return sorted(item for item in os.environ.items() if item[0].startswith(SETTINGS))
