"""The built-in calls, a file for each topic: arguments in, an answer out."""
