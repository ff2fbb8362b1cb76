"""What a query may cost, and the refusal of one that costs more."""

import re
from typing import NamedTuple

from pgmlang.engines.exact.planner import Cost
from pgmlang.errors import Error

DEFAULT_MEMORY = 4_000_000_000
DEFAULT_OPERATIONS = 2e11  # a minute or two
INSISTED_OPERATIONS = 1e14  # under `using exact`
SLICED_OPERATIONS = 1e12  # even then, as more memory would serve far better

_ENGINE_BYTES = 150_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class TooCostly(Error):
    def __init__(self, cost: Cost, message: str, hint: str) -> None:
        super().__init__(message, None, hint)
        self.cost = cost


class Budget(NamedTuple):
    """The memory and the operations that a query may use."""

    memory_bytes: float = DEFAULT_MEMORY
    operations: float = DEFAULT_OPERATIONS

    def less_overhead(self, held_bytes: float = 0) -> "Budget":
        """What is left beside the compiled engine, and what else is held."""
        return self._replace(memory_bytes=max(self.memory_bytes - _ENGINE_BYTES, 0.4 * self.memory_bytes) - held_bytes)

    def allows(self, cost: Cost) -> bool:
        return not cost.is_floor and cost.memory_bytes <= self.memory_bytes and cost.operations <= self.operations

    def require(self, cost: Cost, what: str = "exact inference") -> None:
        if self.allows(cost):
            return
        need = f"{what} would need {'more than' if cost.is_floor else 'about'}"
        if cost.memory_bytes > self.memory_bytes or cost.is_floor:
            needed, allowed = format_bytes(cost.memory_bytes), format_bytes(self.memory_bytes)
            message = f"{need} {needed} of memory, and the budget is {allowed}"
            hint = "observe more variables, or ask about fewer"
            raise TooCostly(cost, message, f"raise it with --memory, {hint}" if cost.memory_bytes < 1e12 else hint)
        message = f"{need} {cost.operations:.2g} operations, and the budget is {self.operations:.2g}"
        may_insist = cost.operations <= INSISTED_OPERATIONS
        raise TooCostly(cost, message, "add `using exact` to wait for it" if may_insist else "observe more variables")


def parse_bytes(text: str) -> int:
    """`4GB`, `512 MiB` or a plain count."""
    match = re.fullmatch(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if match is None or float(match[1]) == 0:
        raise Error(f"{text!r} is not an amount of memory", None, "write it as 4GB or 500MB")
    unit = 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2] or ""]
    return int(float(match[1]) * unit)


def format_bytes(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} PB"
