"""Penalties so large that they only mean "never", cut down to a size that solvers resolve.

A smaller penalty gives a relaxation. Its bound holds for the user's program, and so does its optimum wherever
no penalty is paid.
"""

from dataclasses import replace

import numpy as np

from bpsp_opt.program.form import Form
from bpsp_opt.reformulate.magnitudes import Typical

APART = 1e5  # costs this many times all lesser ones are penalties
MILD = 1e3  # times the largest lesser cost: what the least penalty becomes


def with_milder_penalties(form: Form, typical: Typical) -> Form | None:
    """For a scaled form. None if it has no such costs, or some of them are not plain penalties."""
    sizes = typical.size_of(form.cost)
    ladder = np.unique(sizes[sizes > 0])
    ratios = ladder[1:] / ladder[:-1]
    if not (ratios > APART).any():
        return None
    step = np.argmax(ratios)
    is_large = sizes > ladder[step]
    is_penalty = (form.cost.base > 0) & ~form.cost.uncertain & (form.lower == 0)
    if (is_large & ~is_penalty).any():
        return None
    return replace(form, cost=form.cost.times(np.where(is_large, MILD / ratios[step], 1.0)))
