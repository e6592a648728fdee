"""One `.npz` file of named arrays and a JSON description, written whole or not at all and read without pickle."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from bpsp_opt.arrays import MAX_VALUES
from bpsp_opt.errors import DataError, check_type

FORMAT, VERSION = "bpsp_opt.posterior", 1
MAX_BYTES = 8 * MAX_VALUES


def _checked_path(path: Any) -> Path:
    check_type("path", path, str | os.PathLike, "the name of a file")
    return Path(path)


def write(path: Any, description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """To a new file beside the old one, which it then replaces in one step."""
    target = _checked_path(path).resolve()
    text = json.dumps({**description, "arrays": sorted(arrays)})
    header: dict[str, Any] = {
        "format": np.array(FORMAT),
        "version": np.array(VERSION),
        "description": np.array(text.encode()),
    }
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        try:
            with partial.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, partial)
                np.savez(file, **header, **arrays)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"Cannot save to '{path}': {error.strerror}. Check the folder, and the space left.") from error


def damaged(path: Any, cause: object) -> DataError:
    return DataError(f"'{path}' is damaged, or is not a saved posterior ({cause}). Restore it, or fit the model again.")


def read(path: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The description and the arrays."""
    try:
        file = _checked_path(path).open("rb")
    except OSError as error:
        raise DataError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            members: Any = archive.zip
            if sum(member.file_size for member in members.infolist()) > MAX_BYTES:
                raise ValueError(f"it holds more than {MAX_BYTES:,} bytes")
            if members.testzip() is not None or str(archive["format"]) != FORMAT:
                raise ValueError("its checksums or its format's name are wrong")
            version = int(archive["version"])
            if version == VERSION:
                description = json.loads(archive["description"].item())
                return description, {name: archive[name] for name in description["arrays"]}
    except Exception as error:  # zipfile, zlib, json and NumPy each have their own kinds
        raise damaged(path, error) from error
    raise DataError(
        f"'{path}' has format version {version}, and this release reads version {VERSION}. Upgrade bpsp_opt."
    )
