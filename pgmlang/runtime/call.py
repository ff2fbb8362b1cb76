"""One call of a built-in: reads its arguments, and sends it to the engine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pgmlang.elaborate import values
from pgmlang.elaborate.arguments import refuse_query_parts, require_count, split_options
from pgmlang.elaborate.findings import Conditions, read_conditions
from pgmlang.elaborate.values import Deferred, Value
from pgmlang.elaborate.variables import read_data
from pgmlang.engines.approximate.driver import Resources
from pgmlang.errors import Error, did_you_mean, listing
from pgmlang.execution.paths import expand_home
from pgmlang.ir import evidence as ev
from pgmlang.ir.answer import Answer, Given
from pgmlang.ir.arrays import NO_INTS, Ints
from pgmlang.ir.data import Data
from pgmlang.ir.model import HorizonTooShort
from pgmlang.lower.budget import INSISTED_OPERATIONS, Budget
from pgmlang.lower.conditioning import NoValues, Posterior
from pgmlang.lower.context import ModelContext
from pgmlang.lower.network import Network
from pgmlang.methods import METHODS, Option
from pgmlang.query import placeholders
from pgmlang.query.query import Query, Task
from pgmlang.runtime import bases
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.methods import answered
from pgmlang.runtime.registry import BUILT_INS
from pgmlang.runtime.tracing import Tracer
from pgmlang.syntax import tree

T = TypeVar("T")
Options = dict[str, tree.Expr]


class LabelledQuery(NamedTuple):
    """An inquiry, and the variables of its value's nested keys."""

    inquiry: Query
    axes: tuple[str, ...] = ()


def ask(node: tree.Call, evaluator: Tracer) -> Answer:
    return Invocation(node, evaluator).answer()


class Invocation:
    def __init__(self, node: tree.Call, evaluator: Tracer) -> None:
        self.node, self.runtime = node, evaluator.runtime
        self.evaluator = evaluator.replacing(steps=self.runtime.state.steps)
        self.built_in = BUILT_INS[node.name.text]
        self.seed: tree.Expr | None = None  # given as the call's own option
        self._rests_on_placeholders = False
        self._first_reading = len(evaluator.context.readings)
        self._given: Given | None = None
        self._standing: Given | None = None

    def answer(self) -> Answer:
        """The built-in's answer, which is no better than its arguments, its evidence and the model."""
        self.method  # noqa: B018  (checks it)
        reads, inquiry = self.built_in.reads, None
        declared, is_vague = self.runtime.state.declared, self.runtime.state.is_vague
        if reads == "numbers" and not is_vague:
            declared.require_current_fit()
        if self.built_in.is_query:
            inquiry, axes = self.query()
            answer = answered(self, inquiry)._replace(axes=axes)
            self.vet(inquiry.posterior)
        else:
            given = () if self.built_in.takes_evidence else self.node.given
            refuse_query_parts(self.node._replace(using=None, given=given))
            found = self._at_full_length(lambda: self.built_in.run(self))
            assert found is None or isinstance(found, Answer)
            answer = found or Answer(None, is_inferred=False)
        inputs = self.take_arguments()
        for note in answer.notes:
            self.remark(note)
        answer = answer._replace(quality="approximate") if self._rests_on_placeholders else answer
        if self._standing:
            answer = answer._replace(given=self._given, standing=self._standing)
            known = self.runtime.state.evidence_bases
            inputs += [known[finding.span] for finding in self._standing[0] if finding.span in known]
        if reads == "numbers":
            inputs += bases.of_query(declared, inquiry) if inquiry else bases.of_numbers(declared)
        elif reads == "declarations":
            inputs += bases.of_declarations(declared)
        answer = answer.built_on(inputs)._replace(notes=())
        return answer.without_fit() if reads == "declarations" or (inquiry and inquiry.task is Task.DRAWS) else answer

    def take_arguments(self) -> list[Answer]:
        """The answers that the arguments have drawn on since this was last asked."""
        readings = self.evaluator.context.readings
        taken, readings[self._first_reading :] = readings[self._first_reading :], []
        return [reading.answer for reading in taken]

    def vet(self, posterior: Posterior, evidence: ev.Evidence | None = None) -> None:
        """An answer that passes through placeholders is refused, or is approximate."""
        if posterior.network.placeholders and not self.runtime.is_check:
            evidence = (self._given[0] if self._given else ()) if evidence is None else evidence
            if note := placeholders.vet(posterior, evidence, self.method[0], self.resources(is_own=True), self.budget):
                self._rests_on_placeholders = True
                self.remark(note)

    def _at_full_length(self, read: Callable[[], T]) -> T:
        """A time model is as long as the latest step named, which shows only as the call is read."""
        while True:
            try:
                return read()
            except HorizonTooShort as longer:
                self.evaluator = self.evaluator.replacing(steps=longer.steps)

    def query(self) -> LabelledQuery:
        """It is checked as far as it can be without running."""
        state = self.runtime.state
        try:
            found = self._at_full_length(lambda: self.built_in.run(self))
            query = LabelledQuery(found) if isinstance(found, Query) else found
            assert isinstance(query, LabelledQuery)
            query.inquiry.posterior.base  # noqa: B018
        except NoValues:
            if state.is_vague or state.declared.builder.is_partial:
                raise Deferred from None
            raise
        return query

    @property
    def steps(self) -> int:
        return self.evaluator.context.steps or 1

    @property
    def network(self) -> Network:
        if self.runtime.state.declared.is_invalid:
            raise Deferred
        return self.runtime.state.declared.network(self.steps, self.budget.memory_bytes)

    def remark(self, text: str) -> None:
        self.runtime.remark(text, self.node.span)

    @cached_property
    def method(self) -> tuple[str | None, Options]:
        method, methods = self.node.using, self.built_in.methods
        if method is None:
            return None, {}
        if method.name.text not in methods:
            usual = (
                f"{self.node.name.text} takes {listing(methods)}"
                if methods
                else f"{self.node.name.text} takes no `using`"
            )
            raise Error(
                f"there is no method {method.name.text} here",
                method.name.span,
                did_you_mean(method.name.text, methods, usual),
            )
        refuse_query_parts(method)
        plain, options = split_options(method, methods[method.name.text])
        require_count(
            method,
            plain,
            0,
            0,
            f"{method.name.text}({', '.join(f'{name} = ...' for name in methods[method.name.text])})",
        )
        return method.name.text, options

    def settings(self, topic: str) -> dict[str, Any]:
        """The values of the options given to the method, less its seed."""
        name, nodes = self.method
        options = METHODS[topic][name].options if name else {}
        return {key: self.option(node, options[key]) for key, node in nodes.items() if key != "seed"}

    def option(self, node: tree.Expr, option: Option) -> Any:
        if option.words:
            return self.word(node, option.words)
        number = self.number(node, option.what, option.low, option.high, option.is_whole)
        return int(number) if option.is_whole else number

    def context(self, declared: Declared | None = None) -> ModelContext:
        """For running the model over data."""
        declared, engine = declared or self.runtime.state.declared, self.runtime.engine
        threads, progress = engine.planner.threads, self.runtime.progress
        return ModelContext(declared.model, declared.learned, threads, self.budget, progress, engine.executor)

    @cached_property
    def budget(self) -> Budget:
        budget = self.runtime.engine.budget
        return budget._replace(operations=INSISTED_OPERATIONS) if self.method[0] == "exact" else budget

    def arguments(self, least: int, most: int | None, options: Sequence[str] = ()) -> tuple[list[tree.Expr], Options]:
        for argument in self.node.arguments:
            if isinstance(argument, tree.Equation) and (name := argument.left.span.brief) not in options:
                takers = [method for method, own in self.built_in.methods.items() if name in own]
                for method in [own for own in takers if own in (self.method[0], "iterated")][-1:] or takers[-1:]:
                    hint = f"it is the method's: write {self.node.name.text}(...) using {method}({argument.span.brief})"
                    raise Error(f"{self.node.name.text} has no option {name}", argument.left.span, hint)
        for late in [own for own in self.node.given if isinstance(own, tree.Equation)]:
            if (name := late.left.span.brief) in options and not self.evaluator.names.bound(name):
                raise Error(f"the option {name} comes too late", late.span, "options go before the |")
        plain, named = split_options(self.node, options)
        require_count(self.node, plain, least, most, self.built_in.usage)
        return plain, named

    def read(self, nodes: Sequence[tree.Argument]) -> Conditions:
        """Findings and bare variables, by the network's ids."""
        evidence, bare = read_conditions(self.evaluator, nodes)
        return Conditions(self._dense(evidence), self.network.dense(bare))

    def _dense(self, evidence: ev.Evidence) -> ev.Evidence:
        return ev.renamed(evidence, self.network.dense) if self.runtime.state.declared.builder.has_time else evidence

    def conditions(self, nodes: Sequence[tree.Argument]) -> Conditions:
        """The standing evidence as the nodes update it, and the variables that stand bare among them."""
        evidence, bare = self.read(nodes)
        joined = ev.updated(self._dense(self.runtime.state.evidence), evidence)
        self._given = (joined, self.network.variables)
        self._standing = (joined[: len(joined) - len(evidence)], self.network.variables)
        return Conditions(joined, self.discrete(self.distinct(bare)))

    def evidence(self, nodes: Sequence[tree.Argument] | None = None) -> ev.Evidence:
        """The conditions of a query that has no use for a bare variable."""
        evidence, bare = self.conditions(self.node.given if nodes is None else nodes)
        self.refuse_bare(bare)
        return evidence

    def refuse_bare(self, bare: Ints) -> None:
        if len(bare):
            variable, variables = int(bare[0]), self.network.variables
            hint = f"give it one, as in {variables.setting([variable], [variables.cards[variable] - 1])[0]}"
            raise Error(f"{variables.name(variable)} has no value here", self.node.span, hint)

    def variables(
        self, nodes: Sequence[tree.Argument], evidence: ev.Evidence, bare: Ints = NO_INTS, reals: bool = False
    ) -> Ints:
        """The variables named, where `all` is every one that the conditions do not fix; with `reals`, real ones too."""
        found, variables = [NO_INTS], self.network.variables
        for node in nodes:
            if isinstance(node, tree.All):
                if self.runtime.state.declared.builder.is_partial:
                    raise Deferred
                is_left = np.ones(len(variables.cards), bool)
                is_left[ev.assigned(evidence)] = is_left[bare] = False
                left = variables.declared[is_left[variables.declared]]
                found.append(variables.heads(left) if reals else left[variables.dims[left] == 0])
            else:
                found.append(self.network.dense(self.evaluator.ids(self.evaluator.variables([node]))[0]))
        return np.concatenate(found) if reals else self.discrete(np.concatenate(found))

    def discrete(self, ids: Ints) -> Ints:
        variables = self.network.variables
        for real in ids[variables.dims[ids] != 0][:1].tolist():
            name = variables.name(real)
            hint = f"ask marginals({name}) for its mean and spread, or about a range, as in P({name} > 1)"
            raise Error(f"{name} is real, so it has no table of states", self.node.span, hint)
        return ids

    def distinct(self, variables: Ints) -> Ints:
        """Each once, where it first stands."""
        if len(variables) < 2 or (variables[1:] > variables[:-1]).all():
            return variables
        return variables[np.sort(np.unique(variables, return_index=True)[1])]

    def data(self, node: tree.Expr, found: Value = None) -> Data:
        """`found` is the node's value, if that is known. A check stops here."""
        data = found if isinstance(found, Data) else read_data(self.evaluator, node)
        if self.runtime.is_check:
            raise Deferred
        builder = self.runtime.state.declared.builder
        if builder.has_time and data.by is None:
            for name in [
                name for name in data.names if name.lower() in ("series", "id") and name not in builder.blocks
            ][:1]:
                self.remark(f'all the rows are taken as one series; for one for each {name}, read with by = "{name}"')
        return data

    def text(self, node: tree.Expr, what: str) -> str:
        if (
            isinstance(node, tree.Name)
            and not self.evaluator.names.bound(node.text)
            and not self.evaluator.context.builder.is_open
        ):
            raise Error(f"{what} must be a string", node.span, f'put it in double quotes: "{node.text}"')
        if isinstance(node, tree.Name) and isinstance(self.evaluator.value(node), Data):
            raise Error(f"{what} must be a string, not data", node.span, f"it is written {self.built_in.usage}")
        found = self.evaluator.constant(node, what)
        if found.shape or found.is_truth or (found.labels is None and values.uniform(found) % 1):
            raise Error(f"{what} must be a string, not {values.describe(found)}", node.span, "put it in double quotes")
        return str(values.to_python(found))

    def path(self, node: tree.Expr) -> Path:
        return node.span.source.folder / expand_home(self.text(node, "a path"))

    def word(self, node: tree.Expr | None, choices: Collection[str]) -> str | None:
        """A word given to an option, which is never looked up as a name."""
        if node is None:
            return None
        word = node.text if isinstance(node, tree.Name | tree.String) else node.span.brief
        if word not in choices:
            raise Error(
                f"{word} is not a choice here", node.span, did_you_mean(word, choices, f"they are {listing(choices)}")
            )
        return word

    def flag(self, node: tree.Expr | None, default: bool) -> bool:
        return default if node is None else bool(self.number(node, "this option", 0, 1, is_whole=True))

    def number(self, node: tree.Expr, what: str, low: float, high: float = 1e18, is_whole: bool = False) -> float:
        found = values.as_numbers(self.evaluator.constant(node, what), node.span)
        if found.shape or not low <= (number := float(values.uniform(found))) <= high or (is_whole and number % 1):
            wanted = (
                "true or false"
                if (low, high, is_whole) == (0, 1, True)
                else f"a {'whole ' * is_whole}number from {low:g}"
            )
            raise Error(
                f"{what} cannot be {node.span.brief}",
                node.span,
                f"write {wanted}{f' to {high:g}' * (high < 1e18 and (high > 1 or not is_whole))}",
            )
        return number

    def count(self, node: tree.Expr, what: str, low: int) -> int:
        return int(self.number(node, what, low, is_whole=True))

    def random(self, options: Options) -> np.random.Generator:
        """A stream from the call's own seed, or else the next from the session's."""
        if (node := {**options, **self.method[1]}.get("seed")) is not None:
            return np.random.default_rng([self.count(node, "a seed", 0), 0])
        state = self.runtime.state
        self.runtime.state = state._replace(random_calls=state.random_calls + 1)
        return np.random.default_rng([self.runtime.engine.seed, state.random_calls])

    def fixed_seed(self) -> int:
        """The call's own or else the session's, whatever has been drawn before."""
        node = self.method[1].get("seed", self.seed)
        return self.runtime.engine.seed if node is None else self.count(node, "a seed", 0)

    def resources(self, is_own: bool = False) -> Resources:
        """For an iterative method. One that `is_own` leaves the session's stream alone."""
        given = {"seed": self.seed} if self.seed else {}
        random = np.random.default_rng([self.fixed_seed(), 0, 1]) if is_own else self.random(given).spawn(1)[0]
        return Resources(random, self.runtime.engine.planner, self.budget.memory_bytes, self.runtime.progress)
