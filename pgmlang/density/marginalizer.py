"""What a learner needs of a model and its rows, whichever engine runs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

from pgmlang.engines.approximate.driver import Resources, Trial
from pgmlang.ir.arrays import Floats

Term = tuple[float, Floats]  # a total over the rows, and its gradient by the logs


class Schedule(NamedTuple):
    """Of contrastive divergence or, if `is_persistent`, of PCD. None leaves a number to the learner."""

    is_persistent: bool = True
    k: int = 1
    epochs: int | None = None
    batch: int = 100
    rate: float | None = None


class Contrast(Protocol):
    """`price` is about the nanoseconds of a step. `KEPT` are the attributes that steps change."""

    KEPT: ClassVar[tuple[str, ...]]
    price: float

    def step(self, logs: Floats) -> Floats:
        """The next batch's mean statistics, less those of the chains."""


class Target(Protocol):
    """Costs are about the nanoseconds of one exact run. `total` is the rows' weight."""

    total: float
    has_hidden: bool
    sweep: str

    @property
    def data_cost(self) -> float: ...

    @property
    def model_cost(self) -> float: ...

    def data_term(self, logs: Floats) -> Term:
        """The log weight of each row, with what it hides summed out."""

    def model_term(self, logs: Floats) -> Term:
        """log Z, for each row."""

    def pseudolikelihood(self) -> tuple[Callable[[Floats], Term], float]:
        """The log probability of each cell given the rest of its row; and the cost."""

    def contrast(self, logs: Floats, schedule: Schedule, control: Resources) -> Contrast: ...

    def measure(self, logs: Floats) -> tuple[str, float]:
        """The name of a quick measure of quality, and its mean over rows."""

    def annealed(self, logs: Floats, control: Resources, with_states: bool, **options: int) -> Trial:
        """Its sink is `Kept`."""

    def statistics(self, states: Floats, weights: Floats) -> Floats:
        """Of (variables, n) states from `annealed`."""
