"""The rows of a result's report."""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.program.form import Name
from bpsp_opt.report import number

SHOWN = 12  # entries of a variable
ZERO = 1e-9  # an entry below this share of the largest prints as zero
TITLES = {
    "nvb": "naive variational Bayes",
    "lcvb": "loss-calibrated variational Bayes",
    "rsvb": "risk-sensitive variational Bayes",
    "bayes": "the exact posterior",
    "known": "the given distribution",
    "scenarios": "the given scenarios",
}


def decision_rows(decision: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    for name, values in decision.items():
        flat = np.ravel(values)
        now = np.flatnonzero(~np.isnan(flat))  # a policy leaves the later periods open
        flat = np.nan_to_num(flat)
        flat = np.where(np.abs(flat) < ZERO * np.abs(flat).max(), 0, flat)
        shown = now if len(now) <= SHOWN else np.flatnonzero(flat)[:SHOWN]
        for i in shown:
            key = values.index[i] if isinstance(values, pd.Series) else np.unravel_index(i, np.shape(values)) or None
            rows.append((str(Name(name, key)), number(flat[i])))
        if len(shown) < len(now):
            if more := np.count_nonzero(flat) - len(shown):
                rows.append(("...", f"{more:,} more in .decision"))
            total = f"{number(flat.sum())} ({np.count_nonzero(flat):,} of {len(now):,} are not zero)"
            rows.append((f"{name}, in all", total))
    return rows


def service_rows(table: pd.DataFrame) -> list[tuple[str, str]]:
    """The constraints nearest to failing come first, if not all fit."""
    margins = (table["achieved"] - table["target"]).abs() * np.where(table["met"], 1, -1)
    shown = table if len(table) <= SHOWN else table.iloc[np.argsort(margins.to_numpy(), kind="stable")[:SHOWN]]
    rows = [
        (str(name), f"{number(row.achieved)} against a target of {number(row.target)}{'' if row.met else ': not met'}")
        for name, row in shown.iterrows()
    ]
    return rows + [("...", f"{len(table) - SHOWN:,} more, with more room, in .constraints")] * (len(table) > SHOWN)
