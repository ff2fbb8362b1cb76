"""The calls that judge and learn a graph from data."""

from __future__ import annotations

import numpy as np

from pgmlang.execution.checkpoint import NO_CHECKPOINT, Checkpoint
from pgmlang.ir.answer import Answer
from pgmlang.ir.learned import LearnedEdges
from pgmlang.lower.encoding import EncodedData, encode
from pgmlang.lower.streaming import encode_in_parts
from pgmlang.methods import chosen, options_by_method
from pgmlang.runtime.call import Invocation, Options
from pgmlang.runtime.checkpoints import checkpoint_of
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.registry import built_in
from pgmlang.structure.averaging import GraphPosterior
from pgmlang.structure.learning import Learner, Search
from pgmlang.structure.nodes import arcs_of

SEARCHES = options_by_method("structure")
SEARCH_OPTIONS = ("by", "max_parents", "seed")


def search_of(call: Invocation, options: Options) -> Search:
    call.seed, name = options.get("seed"), call.method[0] if call.method[0] in SEARCHES else None
    by = call.word(options.get("by"), ("log_marginal", "bic", "aic")) or "log_marginal"
    most = call.count(options["max_parents"], "the most parents", 0) if "max_parents" in options else None
    method, _ = chosen("structure", name, None)
    return Search(method.name, by, most, call.settings("structure") if name else {}, call.fixed_seed())


def _learner(
    call: Invocation, declared: Declared, encoded: EncodedData, checkpoint: Checkpoint = NO_CHECKPOINT
) -> Learner:
    return Learner(call.context(declared)._replace(checkpoint=checkpoint), encoded)


@built_in("score(data)", is_query=False, reads="declarations")
def score(call: Invocation) -> Answer:
    data = call.data(call.arguments(1, 1)[0][0])
    declared = call.runtime.state.declared
    learner = _learner(call, declared, encode_in_parts(declared.model, data))
    scores = learner.score(arcs_of(declared.model), call.fixed_seed())
    return Answer(scores, quality="exact" if learner.is_exact else "approximate")


@built_in("learn_edges(data, by = bic, max_parents = 3)", is_query=False, reads="declarations", methods=SEARCHES)
def learn_edges(call: Invocation) -> Answer:
    (node,), options = call.arguments(1, 1, (*SEARCH_OPTIONS, "checkpoint"))
    runtime, search = call.runtime, search_of(call, options)
    runtime.state = runtime.state._replace(is_vague=runtime.is_check)
    data, declared = call.data(node), runtime.state.declared.with_edges(None)
    with checkpoint_of(call, options, declared, data) as checkpoint:
        answer, added = _learner(call, declared, encode(declared.model, data), checkpoint).learn(search)
    edges = LearnedEdges(np.array(sorted(added), np.int64).reshape(-1, 2), call.node.span, search)
    runtime.state = runtime.state._replace(declared=declared.with_edges(edges))
    return answer


@built_in("bootstrap(data, 100)", is_query=False, reads="declarations", methods=SEARCHES)
def bootstrap(call: Invocation) -> Answer:
    (node, *rest), options = call.arguments(1, 2, SEARCH_OPTIONS)
    search, count = (
        search_of(call, options),
        int(call.number(rest[0], "the number of replicates", 1, 1e6, True)) if rest else 100,
    )
    data, declared = call.data(node), call.runtime.state.declared.with_edges(None)
    learner = _learner(call, declared, encode(declared.model, data))
    return learner.bootstrap(search, count, call.random(options))


@built_in("graph_posterior(data)", is_query=False, reads="declarations", methods=options_by_method("graph_posterior"))
def graph_posterior(call: Invocation) -> Answer:
    (node,), options = call.arguments(1, 1, ("max_parents", "seed"))
    search, settings, data = search_of(call, options), call.settings("graph_posterior"), call.data(node)
    learner = _learner(call, declared := call.runtime.state.declared, encode(declared.model, data))
    return GraphPosterior(learner, search, call.method[0], settings).answer()
