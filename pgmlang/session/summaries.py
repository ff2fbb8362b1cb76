"""A line on each built-in, from which the REPL's help and docs/reference.md are made."""

from pgmlang.elaborate.functions import FUNCTIONS
from pgmlang.elaborate.library import from_library, library_names
from pgmlang.runtime.registry import BUILT_INS
from pgmlang.session import commands  # noqa: F401  (it fills the registry)

_LINES = {
    "P": "The probability of an event, or the distribution of some variables",
    "logP": "The same as natural logs",
    "marginals": "Each variable's own distribution",
    "argmax": "The most probable joint state, with the other variables summed out",
    "logZ": "The log of the total weight that agrees with the evidence",
    "expect": "The mean of an expression",
    "entropy": "The joint entropy, in nats",
    "information": "The mutual information, in nats",
    "sample": "Draws of every variable, as data",
    "std_error": "A sampler's standard error, or the posterior sd of a fitted number",
    "explain": "The method and the cost of a query or a fit, which is not run",
    "elbo": "The variational bound of a product distribution, and its gap",
    "observe": "Sets evidence for all later queries",
    "forget": "Drops standing evidence",
    "next_test": "Each unobserved variable's information about D, best first",
    "influence": "How much each finding moves the probability of an event",
    "sensitivity": "The derivative of that probability by each cell of each table",
    "independent": "Whether the graph guarantees it",
    "blanket": "The variables that shield one from the rest",
    "edges": "Every edge of the graph",
    "imap": "A minimal directed or undirected graph for the model, and what it loses",
    "compare": "How the graph's equivalence class differs from another model's",
    "read": "Data from CSV, TSV, Parquet or xlsx",
    "split": "A shuffled pair of parts of the data",
    "write": "Writes data or a result as a table",
    "save": "Writes the model as .pgm, BIF, XMLBIF, NET, XDSL or UAI",
    "draw": "A picture of the model or of a value",
    "fit": "Learns what is free, and keeps it",
    "select": "Fits for each value of a const, and keeps the best",
    "crossval": "The held-out log-likelihood and accuracy",
    "table": "A variable's present table, or the factor on several",
    "posterior": "The posterior over a table or a param",
    "interval": "The central interval of a number, over the posterior",
    "loglik": "The log-likelihood of data",
    "gradient": "Its gradient by each param",
    "predict": "The data, with a variable's distribution given the rest of each row",
    "impute": "The data, with its holes filled",
    "score": "The present graph's scores, with all its tables free",
    "learn_edges": "Searches for the best graph, and keeps its edges",
    "bootstrap": "Each edge's share of the graphs learned from resampled data",
    "graph_posterior": "The probability of each edge, over all graphs",
}

USAGES = {name: BUILT_INS[name].usage for name in sorted(BUILT_INS, key=str.lower)}
USAGES |= {name: function.usage for name, function in FUNCTIONS.items()}
_HEAD = """# Built-ins

This page is generated from the registry. In the REPL, `:help NAME` adds each method's options. The
[functions of numbers](language.md#expressions) are with the language.

| Call | Gives | After `using` |
|---|---|---|"""


def _methods(name: str) -> list[str]:
    return [method + f"({', '.join(options)})" * bool(options) for method, options in BUILT_INS[name].methods.items()]


METHODS = {name: list(own.methods) for name, own in BUILT_INS.items()}
SUMMARIES = {name: [_LINES[name], *(f"using {method}" for method in _methods(name))] for name in BUILT_INS}


def reference() -> str:
    rows = [_HEAD]
    for name in (name for name in USAGES if name in BUILT_INS):
        usage, methods = USAGES[name].replace("|", "\\|"), ", ".join(f"`{own}`" for own in BUILT_INS[name].methods)
        rows.append(f"| `{usage}` | {_LINES[name]} | {methods} |")
    return "\n".join([*rows, ""])


def template_texts() -> dict[str, str]:
    return {name: from_library(name).span.source.text.strip() for name in library_names()}
