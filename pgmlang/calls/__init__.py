"""The built-in calls, a file for each topic: arguments in, an answer out. Importing a file registers its calls."""
