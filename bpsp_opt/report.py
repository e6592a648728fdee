"""Short reports, as text or HTML. Users' labels stay text in both."""

from dataclasses import dataclass, field
from html import escape

import numpy as np


@dataclass
class Report:
    title: str
    sections: list[list[tuple[str, str]]]
    notes: list[str] = field(default_factory=list)

    def text(self) -> str:
        width = max((len(name) for section in self.sections for name, _ in section), default=0)
        blocks = ["\n".join(f"  {name:<{width}}  {value}".rstrip() for name, value in s) for s in self.sections if s]
        return "\n".join([self.title, "\n\n".join(blocks), *(f"Note: {note}" for note in self.notes)])

    def html(self) -> str:
        cell = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
        bodies = ("".join(cell.format(escape(name), escape(value)) for name, value in s) for s in self.sections)
        notes = "".join(f"<p>Note: {escape(note)}</p>" for note in self.notes)
        table = f"<table><tbody>{'</tbody><tbody>'.join(bodies)}</tbody></table>"
        return f"<div><b>{escape(self.title)}</b>{table}{notes}</div>"


class Reported:
    """Prints as its report, and shows it as HTML in a notebook."""

    def report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.report().text()

    def _repr_html_(self) -> str:
        return self.report().html()


def number(value: float) -> str:
    return f"{value + 0.0:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value + 0.0:,.5g}"


def estimate(value: float, stderr: float) -> str:
    if not np.isfinite(value):
        return "not finite, or not known"
    return number(value) + (f" +/- {float(f'{stderr:.2g}'):,g}" if stderr else "")
