"""Plots, with the `plot` extra. Each draws on `ax` or on a new figure, and returns its axes."""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.analysis.evaluate import Evaluation
from bpsp_opt.analysis.record import OURS, Backtest
from bpsp_opt.analysis.study import GAPS, Study
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import DataError, Error, ModelError, check_type, listing
from bpsp_opt.history import History
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.job import Source
from bpsp_opt.methods.over_time.result import PolicyResult
from bpsp_opt.methods.result import Result
from bpsp_opt.model.model import Model
from bpsp_opt.templates import demand

__all__ = ["backtest", "comparison", "components", "fan", "frontier", "iterations", "loss", "service", "stock", "study"]


def _new_axes(columns: int = 1, rows: int = 1) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise Error("Plots need matplotlib. Run: pip install matplotlib") from None
    size = 6.4 if columns == 1 else 3.6 * columns, max(3.6, 1.3 * rows)
    return pyplot.subplots(rows, columns, figsize=size, sharex=rows > 1, layout="constrained")[1]


def _text(label: Any) -> str:
    """A user's label, which matplotlib must not read as maths or hide from the legend."""
    return str(label).replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", str(label).startswith("_"))


def _finished(ax: Any, **labels: Any) -> Any:
    ax.set(**{key: _text(value) for key, value in labels.items()})
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax


def _check_table(table: Any, column: str, maker: str) -> None:
    if not isinstance(table, pd.DataFrame) or column not in table:
        raise ModelError(f"The first argument must be the table that bp.{maker} returns.")


def _dates_below(ax: Any) -> None:
    from matplotlib.dates import ConciseDateFormatter

    ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def _bands(ax: Any, future: pd.Index, paths: Floats, weights: Floats) -> None:
    bands = np.quantile(paths, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0, weights=weights, method="inverted_cdf")
    for k, (label, alpha) in enumerate([("90%", 0.2), ("50%", 0.45)]):
        if len(future) > 1:
            ax.fill_between(future, bands[k], bands[4 - k], color="C0", alpha=alpha, linewidth=0, label=label)
        else:
            ax.vlines(future, bands[k], bands[4 - k], color="C0", alpha=alpha, linewidth=8, label=label)
    ax.plot(future, bands[2], ".-", color="C0", label="median")


def fan(
    source: Source, history: pd.DataFrame, series: Any = None, name: str = "demand_by_period", ax: Any = None
) -> Any:
    """Draw a series' history, and after it the 50% and 90% bands of its forecast.

    Parameters
    ----------
    source
        A `Posterior`, or `Scenarios`.
    history
        The table of dates x series.
    series
        The label of one series. By default the total is drawn.
    name
        The outcome that holds the forecast, as periods x series.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> sales = pd.DataFrame({"tea": [4, 6, 5, 7, 5, 6, 4, 5]}, pd.date_range("2026-01-05", periods=8, freq="W-MON"))
    >>> ax = bp.plots.fan(bp.fit(bp.demand_model(sales, horizon=4)), sales, "tea")
    """
    check_type("The source", source, Source, "a Posterior or Scenarios")
    kept, ax = History(history), ax or _new_axes()
    scenarios = source.scenarios(1024) if isinstance(source, Posterior) else source
    paths, columns = scenarios[name].reshape(len(scenarios), -1, kept.table.shape[1]), scenarios.labels[name][-1]
    columns = kept.table.columns if columns is None else columns
    if series is not None and series not in columns:
        raise DataError(f"There is no series {series!r}. There are {listing(columns)}.")
    paths = paths.sum(axis=2) if series is None else paths[..., columns.get_loc(series)]
    past = (kept.table.sum(axis=1, min_count=1) if series is None else kept.table[series]).iloc[
        -max(56, 4 * paths.shape[1]) :
    ]
    future = kept.following(paths.shape[1])
    ax.plot(past.index, past, ".-", color="0.25", linewidth=0.8, label="history")
    _bands(ax, future, paths, scenarios.weights)
    if isinstance(future, pd.DatetimeIndex):
        _dates_below(ax)
    return _finished(ax, ylabel="total" if series is None else series)


def components(source: Model | Posterior, series: Any = None, axes: Any = None) -> Any:
    """Draw one series' forecast under `demand_model`, and its level, season, price and features.

    The horizon is shaded. `bp.demand.components` has the numbers.

    Parameters
    ----------
    source
        A model from `demand_model`, or its posterior.
    series
        The label of the series. It may be left out if there is only one.
    axes
        Five matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    array of Axes

    Examples
    --------
    >>> sales = pd.DataFrame({"tea": [4, 6, 5, 7, 5, 6, 4, 5]}, pd.date_range("2026-01-05", periods=8, freq="W-MON"))
    >>> axes = bp.plots.components(bp.demand_model(sales, horizon=4), "tea")
    """
    table = demand.components(source, series)
    horizon = (source.model if isinstance(source, Posterior) else source)["demand_by_period"].shape[0]
    names = ("forecast", "level", "season", "price", "features")
    axes, shown = _new_axes(rows=len(names)) if axes is None else axes, table.iloc[-max(120, 5 * horizon) :]
    for ax, name in zip(axes, names):
        ax.plot(shown.index, shown[name], color="C0", linewidth=1)
        ax.axvspan(shown.index[-horizon - 1], shown.index[-1], color="C0", alpha=0.12, linewidth=0)
        if isinstance(shown.index, pd.DatetimeIndex):
            _dates_below(ax)
        _finished(ax, ylabel=name if name in names[:2] else f"\N{MULTIPLICATION SIGN} {name}")
    _finished(axes[0], title=", ".join(map(str, series)) if isinstance(series, tuple) else series or "")
    return axes


def loss(judged: Result | Evaluation, ax: Any = None) -> Any:
    """Draw the objective's distribution over the scenarios, between its 0.1% and 99.9% quantiles.

    Parameters
    ----------
    judged
        What `bp.solve` or `bp.evaluate` returned.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> ax = bp.plots.loss(bp.solve(problem, scenarios))
    """
    check_type("The first argument", judged, Result | Evaluation, "a result or an evaluation")
    judged, ax = (
        Evaluation(judged.job, judged.assessment) if isinstance(judged, Result) else judged,
        ax or _new_axes(),
    )
    finite = np.isfinite(judged.values)
    values, weights = judged.values[finite], judged.weights[finite]
    ax.hist(
        values,
        50,
        range=np.quantile(values, [0.001, 0.999]) if finite.any() else None,
        weights=weights,
        color="C0",
        alpha=0.6,
    )
    if finite.all():
        ax.axvline(judged.mean, color="0.2", label="mean")
        ax.axvline(judged.cvar(0.95), color="C3", linestyle="--", label="mean of the worst 5%")
    return _finished(ax, xlabel="objective", ylabel="probability")


def comparison(table: pd.DataFrame, ax: Any = None) -> Any:
    """Draw how much worse than the best each decision is, with two paired standard errors.

    Parameters
    ----------
    table
        What `bp.compare` returned.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> table = bp.compare(problem, scenarios, {"lean": {"order": 6}, "ample": {"order": 8}})
    >>> ax = bp.plots.comparison(table)
    """
    _check_table(table, "gap_stderr", "compare")
    ax, shown = ax or _new_axes(), table[np.isfinite(table["gap"])].sort_values("gap", ascending=False)
    bars = ax.barh(
        [_text(name) for name in shown.index], shown["gap"], xerr=2 * shown["gap_stderr"], color="C0", alpha=0.7
    )
    ax.bar_label(bars, fmt="%.3g", padding=4)
    ax.margins(x=0.12)
    return _finished(ax, xlabel="worse than the best decision by")


def frontier(table: pd.DataFrame, ax: Any = None) -> Any:
    """Draw the objective against the value that was swept, with two standard errors.

    Parameters
    ----------
    table
        What `bp.sweep` returned.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> order, demand, shelf = cp.Variable(name="order"), cp.Parameter(), cp.Parameter(name="shelf", value=5)
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)), [order <= shelf])
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> table = bp.sweep(problem, bp.Scenarios({"demand": [6, 8]}), shelf, [4, 6, 8])
    >>> ax = bp.plots.frontier(table)
    """
    _check_table(table, "stderr", "sweep")
    ax = ax or _new_axes()
    ax.errorbar(table.index, table["value"], 2 * table["stderr"], fmt="o-", capsize=3)
    return _finished(ax, xlabel=table.index.name, ylabel="objective")


def backtest(result: Backtest, ax: Any = None) -> Any:
    """Draw the model's cumulative saving against each baseline.

    Parameters
    ----------
    result
        What `bp.backtest` returned.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> sales = pd.DataFrame({"tea": [4, 6, 5, 7, 5, 6, 4, 5]}, pd.date_range("2026-01-05", periods=8, freq="W-MON"))
    >>> order, demand = cp.Variable(1, name="order"), cp.Parameter(1)
    >>> program = cp.Problem(cp.Minimize(cp.sum(order + 4 * cp.pos(demand - order))))
    >>> ax = bp.plots.backtest(bp.backtest(bp.Problem(program, [order], {"demand": demand}), sales, origins=2))
    """
    check_type("The first argument", result, Backtest, "what bp.backtest returns")
    ax = ax or _new_axes()
    for name in result.values.columns.drop(OURS):
        ax.plot((result.sign * (result.values[name] - result.values[OURS])).cumsum(), label=_text(f"against {name}"))
    ax.axhline(0, color="0.6", linewidth=0.8)
    if isinstance(result.values.index, pd.DatetimeIndex):
        _dates_below(ax)
    return _finished(ax, ylabel="cumulative saving")


def service(result: Backtest, ax: Any = None) -> Any:
    """Draw each policy's cost per period against its fill rate.

    Parameters
    ----------
    result
        What `bp.backtest` returned for a problem from `bp.replenishment`.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> sales = pd.DataFrame({"tea": [4, 6, 5, 7, 5, 6, 4, 5]}, pd.date_range("2026-01-05", periods=8, freq="W-MON"))
    >>> problem = bp.replenishment(pd.DataFrame({"holding": 1, "shortage": 9}, ["tea"]), periods=2)
    >>> ax = bp.plots.service(bp.backtest(problem, sales, origins=2))
    """
    check_type("The first argument", result, Backtest, "what bp.backtest returns")
    if result.stocking is None:
        raise DataError("This backtest has no fill rates. They come with a problem from bp.replenishment.")
    ax = ax or _new_axes()
    for name, row in result.table.iterrows():
        ax.errorbar(100 * row["fill_rate"], row["value"], row["stderr"], fmt="o", label=_text(name))
    return _finished(ax, xlabel="fill rate, %", ylabel="cost per period")


def stock(result: Result, series: Any = None, name: str = "stock", ax: Any = None) -> Any:
    """Draw the 50% and 90% bands of a variable in the periods ahead, under a policy.

    Parameters
    ----------
    result
        What `bp.solve` returned for a problem with `time`.
    series
        A label of a replenishment, or else a position on the variable's other axes. By default the total is drawn.
    name
        The name of the variable.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> sales = pd.DataFrame({"tea": [4, 6, 5, 7, 5, 6, 4, 5]}, pd.date_range("2026-01-05", periods=8, freq="W-MON"))
    >>> problem = bp.replenishment(pd.DataFrame({"holding": 1, "shortage": 9}, ["tea"]), periods=2)
    >>> result = bp.solve(problem, bp.fit(bp.demand_model(sales, horizon=problem.periods)))
    >>> ax = bp.plots.stock(result, "tea")
    """
    check_type("The first argument", result, PolicyResult, "the result of a problem with `time`")
    assert isinstance(result, PolicyResult)
    paths, timing, ax = result.simulate(), result.job.timing, ax or _new_axes()
    if name not in paths:
        raise DataError(f"There is no variable {name!r}. There are {listing(paths)}.")
    values = np.moveaxis(paths[name], 1 + timing.axis_of(name), 1)
    values, labels = values.reshape(*values.shape[:2], -1), timing.variables[name].series
    labels = pd.RangeIndex(values.shape[2]) if labels is None else labels
    if series is not None and series not in labels:
        raise DataError(f"There is no series {series!r}. There are {listing(labels)}.")
    values = values.sum(axis=2) if series is None else values[..., labels.get_loc(series)]
    weights = result.scenarios.weights if result.posterior is None else np.ones(len(values))
    _bands(ax, pd.RangeIndex(1, values.shape[1] + 1), values, weights)
    ax.locator_params(axis="x", integer=True)
    return _finished(ax, xlabel="periods ahead", ylabel=f"{name}, {'total' if series is None else series}")


def iterations(result: Result, ax: Any = None) -> Any:
    """Draw the min-max objective at each decision that LCVB or RSVB tried, by the q's known at the time.

    Parameters
    ----------
    result
        What `bp.solve` returned for one of those methods.
    ax
        The matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    Axes

    Examples
    --------
    >>> model = bp.Model()
    >>> mean = model.latent("mean", bp.Normal(100, 10))
    >>> _ = model.predict("demand", bp.Normal(mean, 10))
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(cp.pos(order - demand) + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> ax = bp.plots.iterations(bp.solve(problem, bp.fit(model), "lcvb"))
    """
    check_type("The first argument", result, Result, "what bp.solve returns")
    if "objective" not in result.history:
        raise ModelError(f"A result by {result.method!r} has no min-max iterations. Solve with method='lcvb'.")
    ax, history = ax or _new_axes(), result.history
    ax.plot(history["step"], history["objective"], "o-", label="at this decision")
    if "promised" in history:
        ax.plot(
            history["step"] + 1,
            history["objective"] - history["promised"],
            "x",
            color="C1",
            label="promised by the step to it",
        )
    ax.set_xticks(history["step"])
    return _finished(ax, xlabel="step", ylabel="min-max objective (nats)")


def study(result: Study, axes: Any = None) -> Any:
    """Draw each kind of error against the sample size, with two standard errors and its fitted rate.

    Parameters
    ----------
    result
        What `bp.study` returned.
    axes
        Three matplotlib axes to draw on. By default a new figure is made.

    Returns
    -------
    array of Axes

    Examples
    --------
    >>> def model(history):
    ...     belief = bp.Model()
    ...     mean = belief.latent("mean", bp.Normal(100, 30))
    ...     belief.observe("history", bp.Normal(mean, 10), history)
    ...     belief.predict("demand", bp.Normal(mean, 10))
    ...     return belief
    >>> def simulate(size, rng):
    ...     return rng.normal(100, 10, size)
    >>> truth = bp.Scenarios({"demand": simulate(500, np.random.default_rng(0))})
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> found = bp.study(problem, truth, simulate, model, sizes=[4, 64], methods=["nvb"], replications=3)
    >>> axes = bp.plots.study(found)
    """
    check_type("The first argument", result, Study, "what bp.study returns")
    axes, rates = _new_axes(len(GAPS)) if axes is None else axes, result.rates
    for ax, gap in zip(axes, GAPS):
        for method, table in result.table.groupby("method"):
            label = _text(
                f"{method}: {rates.loc[method, gap]:.2f} \N{PLUS-MINUS SIGN} {rates.loc[method, gap + '_stderr']:.2f}"
            )
            ax.errorbar(
                table.index.get_level_values("size"),
                table[gap],
                2 * table[f"{gap}_stderr"],
                fmt="o-",
                markersize=3,
                label=label,
            )
        _finished(ax, xscale="log", yscale="log", xlabel="sample size", title=gap.replace("_", " "))
    return axes
