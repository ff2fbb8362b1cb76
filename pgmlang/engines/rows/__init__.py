"""The engine with a row axis: the same model under each row of data, or each step of a series."""
