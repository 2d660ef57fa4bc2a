"""Reads a config file into its sweeps."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refgrad.sweeps.config.settings import Settings, listed
from refgrad.sweeps.mistakes import UsageError, located, suggestion
from refgrad.sweeps.store.fingerprints import PACKAGE


@dataclass(frozen=True)
class Sweep:
    settings: Settings
    folder: Path | None = None  # that to which its files are relative, if not the current one
    where: str = ""  # how a message refers to it
    inherited: frozenset[str] = frozenset()  # dimensions that it need not use


def shipped_configs() -> dict[str, Path]:
    """The configs that come with refgrad: inside an installed package, or beside a checkout's."""
    inside = PACKAGE / "configs"
    folder = inside if inside.is_dir() else PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(name: str | Path) -> Path:
    """A file, or failing that the shipped config of this name."""
    path, shipped = Path(name), shipped_configs()
    if path.exists() and not path.is_dir():
        return path
    if found := shipped.get(path.as_posix().removeprefix("configs/").removesuffix(".toml")):
        return found
    known = [*map(str, path.parent.glob("*.toml")), *shipped]
    raise UsageError(f"there is no config {str(name)!r}. {suggestion(str(name), known)}")


def read_config(name: str | Path, overrides: Mapping[str, Any] = {}) -> list[Sweep]:
    path = find_config(name)
    with located(str(path)):
        document = _parse(path.read_bytes())
        tables = listed(document.pop("sweep", {}))
        if misspelt := [key for key in document if key.lower() in ("sweep", "sweeps")]:
            raise UsageError(f"unknown key {misspelt[0]!r}. Did you mean 'sweep'?")
        defaults = Settings.read(document)
    sweeps = []
    for number, table in enumerate(tables, 1):
        where = f"{path}: sweep {number}"
        with located(where):
            own = Settings.read(table)
            dims = document.get("dims", {}) | table.get("dims", {})
            settings = Settings.read({**document, **table, "dims": dims, **overrides})
            if not settings.target:
                raise UsageError('it has no target. Add one, as in target = "softmax" or "*".')
        inherited = frozenset(defaults.dims.keys() - own.dims.keys() if len(tables) > 1 else ())
        sweeps.append(Sweep(settings, path.parent, where, inherited))
    return sweeps


def _parse(data: bytes) -> dict[str, Any]:
    # A comment in a Windows code page is harmless. A key or a value in one is not.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        escape = str(error).startswith(("Unescaped", "Invalid hex"))
        hint = " Write paths with / or in single quotes." if escape else ""
        raise UsageError(f"not valid TOML: {error}.{hint}") from error
    if "\N{REPLACEMENT CHARACTER}" in repr(document):
        raise UsageError("it has letters in an unknown encoding. Save it as UTF-8.")
    return document
