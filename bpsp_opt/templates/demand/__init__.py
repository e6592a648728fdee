"""`demand_model`, and the parts that it is built from. Pass any of them in its `parts`, with other priors."""

from bpsp_opt.templates.demand.breakdown import components
from bpsp_opt.templates.demand.dynamics import Level, Lulls, Noise
from bpsp_opt.templates.demand.effects import (
    Effect,
    Features,
    Length,
    Paydays,
    Price,
    Term,
    Trend,
    Weekdays,
    Yearly,
)
from bpsp_opt.templates.demand.model import demand_model
from bpsp_opt.templates.demand.peaks import Peaks
from bpsp_opt.templates.demand.sales import Sales

__all__ = [
    "Effect",
    "Features",
    "Length",
    "Level",
    "Lulls",
    "Noise",
    "Paydays",
    "Peaks",
    "Price",
    "Sales",
    "Term",
    "Trend",
    "Weekdays",
    "Yearly",
    "components",
    "demand_model",
]
