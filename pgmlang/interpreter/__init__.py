"""The session, and the built-in queries."""

from pgmlang.compiler.budget import parse_bytes
from pgmlang.infer.jit import expect_short_life
from pgmlang.interpreter.python_values import setting_value
from pgmlang.interpreter.result import Result
from pgmlang.interpreter.session import Session, UnknownConst, load
from pgmlang.syntax.parser import is_unfinished

__all__ = [
    "Result",
    "Session",
    "UnknownConst",
    "expect_short_life",
    "is_unfinished",
    "load",
    "parse_bytes",
    "setting_value",
]
