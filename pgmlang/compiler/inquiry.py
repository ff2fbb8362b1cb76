"""A query as runs of the engine: all are planned and priced before any is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from pgmlang.compiler.budget import Budget, TooCostly
from pgmlang.compiler.conflict import impossible
from pgmlang.compiler.posterior import Posterior, Slice
from pgmlang.infer.exact import Cost, Goal, Job, Outcome, Planner
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.expr import Expr


class Task(Enum):
    """What an approximate method has to find."""

    TOTAL = "the total weight"
    MEANS = "probabilities"
    ENTROPY = "the entropy of all that is unknown"
    DRAWS = "samples"
    BEST = "the best states"


class Run(NamedTuple):
    """One pass over what the `wanted` variables need. `read` takes from it all that outlives it.

    A run `of_event` may turn out to have no weight, and then gives None.
    """

    whole: Slice
    goal: Goal
    wanted: Ints
    read: Callable[[Outcome], Any]
    of_event: bool = False


class Inquiry(NamedTuple):
    """`finish` makes the answer, of about `answer_bytes`, from what each run read. `rows` are the draws wanted.

    Where the runs need too wide a table, a sampler can instead `average` an expression's lanes, and finish those.
    """

    posterior: Posterior
    runs: Callable[[Budget], Sequence[Run]]
    finish: Callable[[list[Any]], Any]
    answer_bytes: float = 0
    task: Task = Task.MEANS
    rows: int = 0
    average: tuple[Callable[[], Expr], Callable[[Floats], Any]] | None = None

    def require_room(self, budget: Budget) -> None:
        budget.require(Cost(0, self.answer_bytes), "a table over all that is asked")

    def cost(self, planner: Planner, budget: Budget) -> Cost:
        try:
            return self._total(self._planned(planner, budget))
        except TooCostly as refusal:
            return refusal.cost

    def answer(self, planner: Planner, budget: Budget) -> Any:
        planned = self._planned(planner, budget)
        budget.require(self._total(planned))
        readings = []
        for run, job in planned:
            outcome = job.run() if job else None
            if outcome is None or not outcome.is_possible:
                if not run.of_event:
                    raise impossible(self.posterior.network, self.posterior.evidence, planner, budget)
                outcome = None
            readings.append(outcome and run.read(outcome))
            del outcome
        return self.finish(readings)

    def _total(self, planned: list[tuple[Run, Job | None]]) -> Cost:
        costs = [job.cost for _, job in planned if job]
        memory = max((cost.memory_bytes for cost in costs), default=0) + self.answer_bytes
        return Cost(sum(cost.operations for cost in costs), memory, any(cost.is_floor for cost in costs))

    def _planned(self, planner: Planner, budget: Budget) -> list[tuple[Run, Job | None]]:
        self.require_room(budget)
        return [pair for run in self.runs(budget) for pair in self._jobs(run, planner, budget)]

    def _jobs(self, run: Run, planner: Planner, budget: Budget) -> Iterator[tuple[Run, Job | None]]:
        """Marginals that do not fit together may fit in groups, as each group needs only its own ancestors."""
        job = self.posterior.job(run.whole, run.goal, run.wanted, planner, budget)
        marginals = run.goal.marginals
        if job is None or len(marginals) < 2 or budget.allows(job.cost):
            yield run, job
            return
        divided: list[tuple[Run, Job | None]] = []
        if len(run.whole.needed(marginals[:0])) < len(job.factors):
            for half in np.array_split(marginals, 2)[::-1]:
                divided += self._jobs(run._replace(goal=Goal(marginals=half), wanted=half), planner, budget)
                if not budget.allows(self._total(divided)):
                    divided.clear()
                    break
        yield from divided or [(run, job)]
