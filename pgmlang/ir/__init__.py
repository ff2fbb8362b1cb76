"""The immutable types that every stage shares."""
