"""A backtest in which each period starts where the last one ended."""

from importlib import import_module
from typing import Any

from bpsp_opt.analysis.rolling.loop import Rolling, World
from bpsp_opt.program.problem import Problem

__all__ = ["Rolling", "world_of"]


def world_of(problem: Problem, carry: Any, sold: Any) -> World:
    """Each is imported when it is needed, since a replenishment brings Pyomo with it."""
    if hasattr(problem, "stock"):
        return import_module("bpsp_opt.analysis.rolling.shelves").Shelves(problem, carry, sold)
    return import_module("bpsp_opt.analysis.rolling.carried").Carried(problem, carry, sold)
