"""Pictures of plain values: graphs by Graphviz, plots by matplotlib, and tables as HTML."""
