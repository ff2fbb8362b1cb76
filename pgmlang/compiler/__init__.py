"""Checks and elaborates syntax into the IR, and lowers the IR and a question to the engine's arrays."""
