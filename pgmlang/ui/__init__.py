"""The command line and the REPL: all printing happens here."""
