"""The user's Pyomo or CVXPY program, read into one two-stage form."""
