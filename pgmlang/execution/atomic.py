"""Writes a file whole or not at all."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pgmlang.errors import Error


def write_whole(path: Path, fill: Callable[[Path], object]) -> None:
    """Have `fill` write a scratch file beside the target, which then takes its place and its permissions."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}")
    try:
        scratch.touch(exist_ok=False)
        with suppress(FileNotFoundError):
            shutil.copymode(target, scratch)
        fill(scratch)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    except (OSError, ValueError) as fault:
        hint = "check that the folder exists and has room; any old file is as it was"
        raise Error(f"cannot write {path}: {getattr(fault, 'strerror', None) or fault}", None, hint) from None
    finally:
        with suppress(OSError, ValueError):
            scratch.unlink()
