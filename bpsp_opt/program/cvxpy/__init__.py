"""CVXPY problems, in and out."""
