"""The query methods, a file for each. Importing one puts it in the registry.

Its topics are "probability", "logZ", "argmax" and "sample". These files are read at start-up, so each imports its
engine only when it runs.
"""

# isort: off
# Help and errors list the methods in this order.
from pgmlang.query.methods import exact, mean_field, propagation, gibbs, importance, ais, bounds  # noqa: F401
