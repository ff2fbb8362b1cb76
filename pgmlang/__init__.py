"""A small declarative language for probabilistic graphical models."""

from pgmlang.errors import Error
from pgmlang.session import Result, Session, load

__all__ = ["Error", "Result", "Session", "load"]


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext pgmlang`."""
    from pgmlang.ui.notebook import install

    install(shell)
