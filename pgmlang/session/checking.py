"""The static check: finds the errors that show without data or inference.

Each call is held to its signature and prepared, but not run. Its value is `UNKNOWN`, as is all that is computed
from that, and its signature says what it leaves unknown about the session.
"""

from __future__ import annotations

from dataclasses import dataclass

from pgmlang.elaborate.values import UNKNOWN, Deferred
from pgmlang.errors import Error
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import Floats
from pgmlang.lower.conditioning import NoValues
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.registry import answer_call, prepared
from pgmlang.runtime.signatures import SIGNATURES, Signature
from pgmlang.runtime.state import Runtime
from pgmlang.runtime.tracing import Tracer
from pgmlang.session.commands import evaluate_command
from pgmlang.syntax import tree


@dataclass
class Checker:
    """Checks commands in their order, and keeps track of what it can no longer know."""

    knows_numbers: bool = True  # what has been fitted, and all the evidence
    knows_variables: bool = True

    def check(self, statement: tree.Command, runtime: Runtime) -> None:
        evaluator = Tracer.of(runtime, self._check_call)
        present_values = evaluator.context.theta

        def theta() -> Floats:
            if not present_values or not self.knows_numbers:
                raise Deferred
            return present_values()

        try:
            evaluate_command(statement, evaluator.replacing(theta=theta))
        except Deferred:
            self.knows_numbers &= not isinstance(statement, tree.Fitted)

    def _check_call(self, node: tree.Call, evaluator: Tracer) -> Answer:
        signature, declared = SIGNATURES[node.name.text], evaluator.runtime.state.declared
        is_known = self.knows_numbers and not declared.builder.is_partial
        try:
            if signature.is_static and (is_known or signature.changes == "evidence"):
                return answer_call(node, evaluator)
            call = Invocation(node, evaluator)
            if signature.reads == "numbers" and self.knows_numbers:
                declared.require_current_fit()
            prepared(call)
        except (Error, Deferred) as fault:
            self._forget(signature)
            if isinstance(fault, NoValues) and not (is_known and self.knows_numbers):
                raise Deferred from None
            raise
        self._forget(signature)
        return Answer(None if signature.gives == "nothing" else UNKNOWN)

    def _forget(self, signature: Signature) -> None:
        """Give up knowing what a call that was not evaluated would have changed."""
        self.knows_numbers &= signature.changes == "nothing"
        self.knows_variables &= signature.changes != "variables"
