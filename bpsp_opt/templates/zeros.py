"""What the zeros in a table of sales, periods x series, say about each series."""

import numpy as np

from bpsp_opt.arrays import Array

SURPRISING = 2.0  # -log of the chance from which a pattern counts as no accident
MISSED = (SURPRISING, 5.0, 12.0)  # sales that a run of zeros has missed, from which it counts as each class
RUN_CLASSES = len(MISSED) + 2  # with no run, and not yet sold


def before_launch(values: Array) -> Array:
    """Leading zeros that outlast the series' later gaps between sales. Two such gaps are kept, as chance allows."""
    is_zero, selling = values == 0, np.sum(values > 0, axis=0)
    leading = is_zero & (np.cumsum(values > 0, axis=0) == 0) & (selling > 0)
    run = leading.sum(axis=0)
    gap = (is_zero.sum(axis=0) - run + 1) / np.maximum(selling, 1)
    return leading & (run * np.log1p(1 / gap) > SURPRISING) & (np.cumsum(leading, axis=0) <= run - np.rint(2 * gap))


def packs(counts: Array) -> Array:
    """The multiple in which each series sells. Only slow ones have any: a steady 10 a day is not one pack by chance."""
    selling = np.sum(counts > 0, axis=0)
    pack = np.maximum(np.gcd.reduce(np.nan_to_num(counts).clip(max=2**53).astype(np.int64), axis=0), 1)
    return np.where((selling * np.log(pack) > SURPRISING) & (selling <= np.sum(counts == 0, axis=0)), pack, 1.0)


def run_classes(values: Array) -> Array:
    """For each period and the next one: how surprising the run of zeros before it is, judged only by its past."""
    classes = np.zeros((len(values) + 1, values.shape[1]), dtype=int)
    seen, run, selling = np.zeros((3, values.shape[1]))
    for t, row in enumerate(values, 1):
        seen, selling = seen + ~np.isnan(row), selling + (row > 0)
        run = np.where(row > 0, 0, run + (row == 0))
        # -log of the chance of a zero, from the share of earlier periods that sold
        surprise = -run * np.log1p(-selling / (seen - run + 1))
        classes[t] = np.where(selling > 0, np.searchsorted(MISSED, surprise), (RUN_CLASSES - 1) * (run > 2))
    return classes
