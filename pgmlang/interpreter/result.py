"""What a statement that prints gives."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from pgmlang.ir.data import Data


@dataclass(frozen=True)
class Result:
    """`value` has the shape that `--json` prints, and `data` holds all the rows when it is data.

    `query` names the call that gave it, `axes` the variables of its nested keys, and `evidence` the
    standing findings that it rests on.
    """

    value: Any
    source: str
    line: int
    seconds: float
    method: str = "exact"
    quality: str = "exact"
    data: Data | None = field(default=None, repr=False)
    query: str | None = field(default=None, repr=False)
    axes: tuple[str, ...] = field(default=(), repr=False)
    evidence: str = field(default="", repr=False)

    def to_json(self) -> str:
        record = {name: getattr(self, name) for name in ("line", "source", "value", "method", "quality")}
        record["seconds"] = round(self.seconds, 6)
        try:
            return json.dumps(record, allow_nan=False)
        except ValueError:
            return json.dumps(_strict(record), allow_nan=False)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value
