"""`demand_model`, assembled from its parts."""

from collections.abc import Mapping, Sequence
from typing import Any

from bpsp_opt.errors import ModelError, whole_number
from bpsp_opt.model.model import Model
from bpsp_opt.templates.demand import effects
from bpsp_opt.templates.demand.breakdown import DemandModel
from bpsp_opt.templates.demand.dynamics import Level, Lulls, Noise
from bpsp_opt.templates.demand.effects import Effect
from bpsp_opt.templates.demand.forecast import Forecast
from bpsp_opt.templates.demand.learning import learn
from bpsp_opt.templates.demand.peaks import Peaks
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
    Peaks(),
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
    """Build a model of the coming demand for every series in a table of sales.

    Each series has its own level, pace, noise, seasons and lulls, under priors learnt from all series. The history is
    filtered when the model is built, so the latents are today's unknowns: "level" (a log), "elasticity" and
    "<feature>_effect", each by series.

    Parameters
    ----------
    history : DataFrame or Series
        Dates x series. NaN, or a missing date, means closed or not listed. See `bp.tidy_history`. It may
        have up to 20,000,000 cells, and the last 1,500 periods are read.
    horizon : int
        The number of periods to predict, up to 1,000.
    features : dict, optional
        From names to a Series by date, or a DataFrame like the history. Each runs through the horizon.
    stockouts : DataFrame, optional
        Like the history, and true where demand was at least the sales.
    prices : DataFrame, optional
        Like the history, through the horizon. Each series gets its own elasticity.
    attributes : DataFrame, optional
        By series, of categories or numbers. Series that share an attribute, or a level of a MultiIndex, learn from
        each other, and a series with no history starts from its siblings.
    parts : list, optional
        Parts from `bp.demand`. Each replaces the default of its class; a new kind of `Effect` is added.
    without : list, optional
        Classes of effects to leave out, such as `bp.demand.Trend`.

    Returns
    -------
    Model
        With the outcomes "demand" (by series, over the whole horizon), "demand_by_period" (periods x series) and
        "demand_by_series" (series x periods).

    Examples
    --------
    >>> dates = pd.date_range("2024-01-01", periods=30)
    >>> sales = pd.DataFrame({"rye": [9, 12, 10] * 10, "wheat": [31, 26, 33] * 10}, dates)
    >>> scenarios = bp.fit(bp.demand_model(sales, horizon=7)).scenarios(256)
    >>> scenarios["demand_by_period"].shape
    (256, 7, 2)
    >>> np.median(scenarios["demand"], axis=0).round(-1)
    array([ 70., 210.])
    """
    sales = Sales(history, whole_number("horizon", horizon, most=MAX_HORIZON), features, stockouts, prices, attributes)
    level, noise, lulls, *chosen = _chosen(parts, without)
    learnt = learn(sales, effects.checked_terms(chosen, sales), level, noise, lulls)
    model = DemandModel()
    forecast = Forecast(model, sales, learnt)
    forecast.add_history()
    forecast.add_outcomes()
    model.split = forecast.split()
    return model


def _chosen(parts: Sequence[Part], without: Sequence[type]) -> list[Any]:
    """The default parts in their order, each replaced by a given one of its class; then the user's own."""
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Part) for part in parts):
        raise ModelError(f"`parts` must be a list such as [bp.demand.Price(mean=-2)], not {parts!r}.")
    if not isinstance(without, list | tuple) or not all(isinstance(k, type) and issubclass(k, Effect) for k in without):
        raise ModelError(f"`without` must be a list of classes of effects, such as [bp.demand.Trend]; not {without!r}.")
    chosen, kinds = [], tuple(map(type, PARTS))
    for usual, kind in zip(PARTS, kinds):
        if len(given := [part for part in parts if isinstance(part, kind)]) > 1:
            raise ModelError(f"`parts` has more than one {kind.__name__}. Give one of each.")
        chosen += [] if kind in without else given or [usual]
    return chosen + [part for part in parts if not isinstance(part, kinds)]
