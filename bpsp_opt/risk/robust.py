"""Distributionally robust expectation."""

from bpsp_opt.risk.measure import Risk


class Robust(Risk):
    pass
