"""The report that a result prints as."""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.program.form import Name
from bpsp_opt.report import Report, estimate, number

SHOWN = 12  # entries of a variable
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
        flat = np.where(np.abs(flat) < 1e-9 * np.abs(flat).max(), 0, flat)
        shown = np.arange(len(flat)) if len(flat) <= SHOWN else np.flatnonzero(flat)[:SHOWN]
        for i in shown:
            key = values.index[i] if isinstance(values, pd.Series) else np.unravel_index(i, np.shape(values)) or None
            rows.append((str(Name(name, key)), number(flat[i])))
        if len(shown) < len(flat):
            if more := np.count_nonzero(flat) - len(shown):
                rows.append(("...", f"{more:,} more in .decision"))
            total = f"{number(flat.sum())} ({np.count_nonzero(flat):,} of {len(flat):,} are not zero)"
            rows.append((f"{name}, in all", total))
    return rows


def service_rows(table: pd.DataFrame) -> list[tuple[str, str]]:
    """The constraints nearest to failing come first, if not all fit."""
    margins = (table["achieved"] - table["target"]).abs() * np.where(table["met"], 1, -1)
    shown = table if len(table) <= SHOWN else table.iloc[np.argsort(margins.to_numpy(), kind="stable")[:SHOWN]]
    rows = [
        (str(name), f"{number(row.achieved)} against a target of {number(row.target)}")
        for name, row in shown.iterrows()
    ]
    return rows + [("...", f"{len(table) - SHOWN:,} more, with more room, in .constraints")] * (len(table) > SHOWN)


def of_result(result: Any) -> Report:
    sign, assessment = result.job.sign, result.assessment
    low, high = assessment.quantile([0.05, 0.95], sign)
    scenarios = f"{len(result.scenarios):,}"
    if result.resolution:
        scenarios += f", checked on {len(assessment.losses):,} fresh ones"
        scenarios += f" (probabilities under {result.resolution:.1g} may be missed)"
    summary = [
        (
            f"{result.job.risk or 'Expected objective'} ({'min' if sign > 0 else 'max'})",
            estimate(result.value, result.stderr),
        ),
        ("In 9 cases of 10", f"{number(low)} to {number(high)}"),
        ("Scenarios", scenarios),
        ("Status", result.status),
    ]
    title = TITLES.get(result.method, f"the posterior ({result.method})")
    return Report(
        f"Decision by {title}",
        [decision_rows(result.decision), summary, service_rows(assessment.constraints)],
        result.notes,
    )
