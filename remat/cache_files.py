"""Versioned JSON files that are only a cache: one that is missing or damaged is a miss."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any


def read(path: Path, version: int) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_text())
    except (OSError, ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and fields.get("version") == version else None


def write(path: Path, version: int, fields: dict[str, Any]) -> None:
    """Writes the file whole or not at all, since ranks may share the folder."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({"version": version, **fields}, file)
        os.replace(file.name, path)
