"""Fitting q: the families, the evidence bound and its ascent, and the asymptotic approximations."""
