"""Short reports, as text or HTML. Users' labels stay text in both."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.program.form import Name

SHOWN = 12  # entries of a variable
TITLES = {
    "nvb": "naive variational Bayes",
    "lcvb": "loss-calibrated variational Bayes",
    "rsvb": "risk-sensitive variational Bayes",
    "bayes": "the exact posterior",
    "scenarios": "the given scenarios",
}


@dataclass
class Report:
    title: str
    sections: list[list[tuple[str, str]]]
    notes: list[str] = field(default_factory=list)

    def text(self) -> str:
        width = max(len(name) for section in self.sections for name, _ in section)
        blocks = ["\n".join(f"  {name:<{width}}  {value}".rstrip() for name, value in s) for s in self.sections if s]
        return "\n".join([self.title, "\n\n".join(blocks), *(f"Note: {note}" for note in self.notes)])

    def html(self) -> str:
        cell = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        bodies = ("".join(cell.format(escape(name), escape(value)) for name, value in s) for s in self.sections)
        notes = "".join(f"<p>Note: {escape(note)}</p>" for note in self.notes)
        return f"<div><b>{escape(self.title)}</b><table><tbody>{'</tbody><tbody>'.join(bodies)}</tbody></table>{notes}</div>"


def number(value: float) -> str:
    return f"{value + 0.0:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value + 0.0:,.5g}"


def estimate(value: float, stderr: float) -> str:
    if not np.isfinite(value):
        return "not finite, or not known"
    return number(value) + (f" +/- {float(f'{stderr:.2g}'):,g}" if stderr else "")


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
            rows.append((f"{name}, in all", f"{number(flat.sum())} ({np.count_nonzero(flat):,} of {len(flat):,} are not zero)"))
    return rows


def of_result(result: Any) -> Report:
    sign, assessment = result.job.sign, result.assessment
    low, high = assessment.quantile([0.05, 0.95], sign)
    scenarios = f"{len(result.scenarios):,}"
    if result.resolution:
        scenarios += f", checked on {len(assessment.losses):,} fresh ones (probabilities under {result.resolution:.1g} may be missed)"
    summary = [
        (f"Expected objective ({'min' if sign > 0 else 'max'})", estimate(result.value, result.stderr)),
        ("In 9 cases of 10", f"{number(low)} to {number(high)}"),
        ("Scenarios", scenarios),
        ("Status", result.status),
    ]
    title = TITLES.get(result.method, f"the {result.method} posterior")
    return Report(f"Decision by {title}", [decision_rows(result.decision), summary], result.notes)
