"""The folder of compiled programs and of the verdicts that `refgrad certify` remembers."""

import contextlib
import os
from pathlib import Path

import platformdirs

LIMIT = 2 * 2**30


def cache_folder() -> Path:
    chosen = os.environ.get("REFGRAD_CACHE_DIR")
    return Path(chosen).resolve() if chosen else platformdirs.user_cache_path("refgrad")


def prune(limit: int = LIMIT) -> None:
    """Delete the least recently used entries beyond `limit` bytes.

    JAX can bound its cache itself, but then lists the whole folder at every compilation.
    """
    entries = []
    for pattern in ("compiled/*-cache", "verdicts/*/results.jsonl"):
        for path in cache_folder().glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # another run may be pruning too
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
