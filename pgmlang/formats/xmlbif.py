"""Reads XMLBIF: version 0.3, whose child changes fastest, and 0.2, whose child changes slowest."""

from math import prod

import numpy as np

from pgmlang.errors import Error, Source
from pgmlang.formats import markup
from pgmlang.formats.imported import Imported
from pgmlang.formats.network import FileNetwork, unsupported


def read(source: Source) -> Imported:
    root, network = markup.parse(source), FileNetwork()
    body = root if root.tag == "network" else root.one("network")
    for variable in body.all("variable"):
        name, kind = variable.one("name").text, variable.attributes.get("type", "nature").lower()
        if kind not in ("nature", "chance", "discrete"):
            raise unsupported(kind, name, variable.span)
        network.add_variable(name, [state.text for state in variable.all("outcome", "value")], variable.span)
    for family in body.all("definition", "probability"):
        for entry in family.all("entry", "default")[:1]:
            raise Error(f"<{entry.tag}> is not read", entry.span, "export the whole table, as XMLBIF 0.3")
        keys, table = [node.text for node in (*family.all("given"), family.one("for"))], family.one("table")
        shape = network.shape(keys, family.span)
        cells = network.numbers(table.text.replace(",", " ").split(), prod(shape), table.span)
        cells = np.ravel(cells.reshape(shape[-1], -1).T) if family.tag == "probability" else cells
        network.add_table(keys, cells, table.span)
    return network.finished(root.span)
