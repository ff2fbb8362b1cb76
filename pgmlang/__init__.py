"""A small declarative language for probabilistic graphical models."""

from pgmlang.errors import Error
from pgmlang.interpreter import Result, Session, load

__all__ = ["Error", "Result", "Session", "load"]
