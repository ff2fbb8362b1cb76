"""Expectation-maximisation and variational Bayes."""
