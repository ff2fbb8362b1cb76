"""One call of a built-in: reads its arguments, and sends it to the engine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pgmlang.compiler.arguments import refuse_query_parts, require_count, split_options
from pgmlang.compiler.budget import INSISTED_OPERATIONS, Budget
from pgmlang.compiler.evaluator import Evaluator
from pgmlang.compiler.findings import Conditions, read_conditions
from pgmlang.compiler.inquiry import Inquiry
from pgmlang.compiler.lower import Network
from pgmlang.compiler.values import UNKNOWN, Deferred, Value
from pgmlang.errors import Error
from pgmlang.interpreter.registry import BUILT_INS
from pgmlang.interpreter.state import Runtime
from pgmlang.ir import evidence as ev
from pgmlang.ir.arrays import NO_INTS, Ints
from pgmlang.syntax import tree


class Call:
    def __init__(self, node: tree.Call, evaluator: Evaluator, runtime: Runtime) -> None:
        self.node, self.evaluator, self.runtime = node, evaluator, runtime
        self.built_in = BUILT_INS[node.name.text]

    def value(self) -> Value:
        if not self.built_in.is_query:
            refuse_query_parts(self.node)
            found = self.built_in.run(self)
            assert not isinstance(found, Inquiry)
            return found
        inquiry = self.inquiry()
        answer: Value = UNKNOWN if self.runtime.is_check else inquiry.answer(self.runtime.engine.planner, self.budget)
        return answer

    def inquiry(self) -> Inquiry:
        """The query, checked as far as it can be without running."""
        self.budget  # noqa: B018
        inquiry = self.built_in.run(self)
        assert isinstance(inquiry, Inquiry)
        state = self.runtime.state
        if not state.declared.draft.is_partial and not state.is_evidence_partial:
            inquiry.posterior.base  # noqa: B018
        return inquiry

    @property
    def network(self) -> Network:
        return self.runtime.state.declared.network

    @cached_property
    def method_options(self) -> dict[str, tree.Expr]:
        method = self.node.using
        if method is None:
            return {}
        if method.name.text != "exact":
            raise Error(f"there is no method {method.name.text}", method.name.span, "this version has only `exact`")
        refuse_query_parts(method)
        plain, options = split_options(method, ("seed",) if self.node.name.text == "sample" else ())
        require_count(method, plain, 0, 0, "using exact")
        return options

    @cached_property
    def budget(self) -> Budget:
        budget = self.runtime.engine.budget
        self.method_options  # noqa: B018
        return budget._replace(operations=INSISTED_OPERATIONS) if self.node.using else budget

    def arguments(
        self, least: int, most: int | None, options: Sequence[str] = ()
    ) -> tuple[list[tree.Expr], dict[str, tree.Expr]]:
        plain, named = split_options(self.node, options)
        require_count(self.node, plain, least, most, self.built_in.usage)
        return plain, named

    def conditions(self, nodes: Sequence[tree.Argument]) -> Conditions:
        """The standing evidence as the nodes update it, and the variables that stand bare among them."""
        evidence, bare = read_conditions(self.evaluator, nodes)
        standing = self.runtime.state.evidence
        joined = ev.updated(standing, evidence)
        self.runtime.used_evidence = joined[: len(joined) - len(evidence)]
        return Conditions(joined, self.distinct(bare))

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

    def variables(self, nodes: Sequence[tree.Argument], evidence: ev.Evidence, bare: Ints = NO_INTS) -> Ints:
        """The variables named, where `all` is every one that the conditions do not fix."""
        found = [NO_INTS]
        for node in nodes:
            if isinstance(node, tree.All):
                if self.runtime.state.declared.draft.is_partial:
                    raise Deferred
                declared = self.network.variables.declared
                is_left = np.ones(len(self.network.variables.cards), bool)
                is_left[ev.assigned(evidence)] = is_left[bare] = False
                found.append(declared[is_left[declared]])
            else:
                found.append(self.evaluator.ids(self.evaluator.variables([node]))[0])
        return np.concatenate(found)

    def distinct(self, variables: Ints) -> Ints:
        """Each once, where it first stands."""
        if len(variables) < 2 or (variables[1:] > variables[:-1]).all():
            return variables
        return variables[np.sort(np.unique(variables, return_index=True)[1])]

    def random(self, options: dict[str, tree.Expr]) -> np.random.Generator:
        """A stream from the call's own seed, or else the next from the session's."""
        if (node := {**options, **self.method_options}.get("seed")) is not None:
            seed = self.evaluator.integer(node, "a seed")
            if seed < 0:
                raise Error("a seed cannot be negative", node.span, "write 0 or more")
            return np.random.default_rng([seed, 0])
        state = self.runtime.state
        self.runtime.state = state._replace(random_calls=state.random_calls + 1)
        return np.random.default_rng([self.runtime.engine.seed, state.random_calls])
