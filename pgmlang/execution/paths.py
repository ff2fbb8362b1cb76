"""Paths as users write them."""

import os


def expand_home(path: str | os.PathLike[str]) -> str:
    """With the home folder for a leading `~`. A path that no file can have is left to fail where it is opened."""
    try:
        return os.path.expanduser(path)
    except ValueError:
        return os.fspath(path)
