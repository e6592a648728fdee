"""Probability distributions, usable as priors, likelihoods and predictions."""
