"""`demand_model`, assembled from its parts."""

from collections.abc import Mapping, Sequence
from typing import Any

from bpsp_opt.errors import ModelError, whole_number
from bpsp_opt.model.model import Model
from bpsp_opt.templates.demand import effects
from bpsp_opt.templates.demand.dynamics import Level, Lulls, Noise
from bpsp_opt.templates.demand.effects import Effect
from bpsp_opt.templates.demand.forecast import Forecast
from bpsp_opt.templates.demand.learning import learn
from bpsp_opt.templates.demand.sales import Sales

MAX_HORIZON = 1000
Part = Effect | Level | Noise | Lulls
PARTS: tuple[Part, ...] = (
    Level(),
    Noise(),
    Lulls(),
    effects.Trend(),
    effects.Weekdays(),
    effects.Paydays(),
    effects.Yearly(),
    effects.Peaks(),
    effects.Length(),
    effects.Price(),
    effects.Features(),
)


def demand_model(
    history: Any,
    horizon: int = 1,
    features: Mapping[str, Any] | None = None,
    stockouts: Any = None,
    prices: Any = None,
    attributes: Any = None,
    *,
    parts: Sequence[Part] = (),
    without: Sequence[type] = (),
) -> Model:
    sales = Sales(history, whole_number("horizon", horizon, most=MAX_HORIZON), features, stockouts, prices, attributes)
    level, noise, lulls, *chosen = _chosen(parts, without)
    learnt = learn(sales, effects.checked_terms(chosen, sales), level, noise, lulls)
    model = Model()
    Forecast(model, sales, learnt).add_outcomes()
    return model


def _chosen(parts: Sequence[Part], without: Sequence[type]) -> list[Any]:
    """The default parts in their order, each replaced by a given one of its class; then the user's own."""
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Part) for part in parts):
        raise ModelError(f"`parts` must be a list such as [bp.demand.Price(mean=-2)], not {parts!r}.")
    if not isinstance(without, list | tuple) or not all(isinstance(k, type) and issubclass(k, Effect) for k in without):
        raise ModelError(f"`without` must be a list of classes of effects, such as [bp.demand.Trend]; not {without!r}.")
    chosen = [next((part for part in parts if isinstance(part, type(usual))), usual) for usual in PARTS]
    added = [part for part in parts if not any(part is other for other in chosen)]
    if repeated := [part for part in added if isinstance(part, tuple(map(type, PARTS)))]:
        raise ModelError(f"`parts` has more than one {type(repeated[0]).__name__}. Give one of each.")
    return [part for part in chosen if not isinstance(part, tuple(without))] + added
