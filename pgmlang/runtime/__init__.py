"""What a statement runs with: the state, a call, and the registry of built-ins."""
