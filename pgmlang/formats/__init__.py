"""Reads files: programs as text, and other tools' models as the IR."""
