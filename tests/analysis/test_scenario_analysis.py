from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import bpsp_opt as bp
from tests import cases
from tests.algorithms.test_bank import farmer
from tests.analysis.test_gaps import small_study
from tests.cases import both_languages, newsvendor
from tests.methods.test_failures import covering
from tests.methods.test_risk import cover, relaxed


@both_languages
def test_farmers_value_of_information(language):
    information = bp.value_of_information(*farmer(language))
    assert (information.evpi, information.vss, information.evppi) == (
        pytest.approx(7015.56, abs=0.01),
        pytest.approx(1150),
        None,
    )


def test_the_most_that_data_can_be_worth():
    information = bp.value_of_information(newsvendor("pyomo", 1, 9), bp.fit(cases.regression_demand(34)))
    assert information.evppi == pytest.approx(16.959, rel=0.01) and information.evpi == pytest.approx(30.999, rel=0.005)


def test_compare_pairs_its_errors_and_leaves_the_program_alone():
    problem, posterior = newsvendor("pyomo", 1, 9), bp.fit(cases.regression_demand(34), "meanfield")
    assert list(bp.compare(problem, posterior).index) == ["bayes", "nvb", "lcvb", "plug-in", "mean value"]
    table = bp.compare(
        problem, posterior.refine(), {"bayes": {"order": 162.956}, "near": {"order": 163.5}, "lcvb": {"order": 157.042}}
    )
    assert table.loc["lcvb", "gap"] == pytest.approx(32.993 - 30.999, abs=0.05)
    assert table.loc["near", "gap_stderr"] < table.loc["near", "stderr"] / 5
    assert problem.program.order.value is None


def test_sweeps():
    problem, posterior = (
        cases.products("pyomo", [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 120, True),
        bp.fit(cases.poisson_products()),
    )
    table = bp.sweep(problem, posterior, problem.program.cap, [-1, 60, 120, 500], method="nvb")
    assert table.loc[-1, "status"] == "infeasible" and table["value"].dropna().is_monotonic_decreasing
    assert (
        list(table.loc[120, ["order[0]", "order[1]", "order[2]"]]) == [6, 10, 26] and problem.program.cap.value == 120
    )
    problem = covering("cvxpy")
    problem = relaxed(problem, level := bp.Chance(cover(problem), 0.9))
    assert list(
        bp.sweep(problem, bp.Scenarios({"demand": np.arange(1.0, 101)}), level, [0.5, 0.8])["x"]
    ) == pytest.approx([50, 80])
    with pytest.raises(bp.ModelError, match="mutable Param"):
        bp.sweep(problem, posterior, 3, [1])


HISTORY = pd.DataFrame(
    np.random.default_rng(0).poisson([5, 20], (30, 2)), pd.date_range("2024-01-01", periods=30), ["a", "b"]
)


def simple_model(past):
    if past.index[-1] == HISTORY.index[-3]:
        raise ValueError("a bad day")
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(1, 0.1), labels=past.columns)
    model.observe("sales", bp.Poisson(rate), past)
    model.predict("demand", bp.Poisson(rate))
    return model


def small_backtest(history=HISTORY, **options):
    problem = cases.products("pyomo", [1, 1], [4, 4], [1, 1], 100, labels=["b", "a"])
    return bp.backtest(
        problem,
        history,
        **{"origins": 5, "window": 21, "model": simple_model, "method": "nvb", "n_scenarios": 256, **options},
    )


def test_a_backtest_pays_for_what_happened_and_never_looks_ahead():
    result = small_backtest()
    assert result.failures == {HISTORY.index[-2]: "a bad day"} and len(result.values) == 4
    for origin, decisions in result.decisions.items():
        past = HISTORY.loc[: origin - pd.Timedelta(days=1)].iloc[-21:]
        assert (
            decisions["raw history"]["order"]
            .sort_index()
            .equals(past.quantile(0.8, interpolation="higher").astype(float))
        )
        for policy, decision in decisions.items():
            assert result.values.loc[origin, policy] == pytest.approx(
                cases.newsvendor_loss(decision["order"], HISTORY.loc[origin], 1, 4).sum()
            )
    changed = small_backtest(HISTORY.mask(HISTORY.index.to_series() == HISTORY.index[-1], 99))
    for policy, decision in changed.decisions[HISTORY.index[-1]].items():
        assert decision["order"].equals(result.decisions[HISTORY.index[-1]][policy]["order"])
    with ThreadPoolExecutor(2) as pool:
        pd.testing.assert_frame_equal(small_backtest(executor=pool).table, result.table)


def test_a_backtest_reports_achieved_service():
    import cvxpy as cp

    x, d = cp.Variable(2, name="x"), cp.Parameter(2)
    problem = bp.Problem(
        cp.Problem(cp.Minimize(cp.sum(x)), [enough := x >= d]), [x], {"demand": d}, relax=[bp.Chance(enough, 0.8)]
    )
    result = bp.backtest(problem, HISTORY, origins=3, horizon=2, baselines=["smoothing"], method="nvb")
    met = [
        (d["smoothing"]["x"] >= HISTORY.loc[origin:].iloc[:2].sum()).mean() for origin, d in result.decisions.items()
    ]
    assert result.table.loc["smoothing", "service"] == pytest.approx(np.mean(met))


def test_plots_draw_their_data():
    problem, posterior = newsvendor("pyomo", 1, 9), bp.fit(cases.regression_demand(34), "meanfield")
    result, history = bp.solve(problem, posterior, "lcvb"), HISTORY.rename(columns={"a": r"$\a$"})
    frontier = pd.DataFrame({"value": [3.0, 2], "stderr": 0.1}, pd.Index([1, 2], name="budget"))
    axes = [
        bp.plots.fan(bp.fit(bp.demand_model(history, horizon=7)), history, r"$\a$"),
        bp.plots.loss(result),
        bp.plots.comparison(bp.compare(problem, posterior, {"one": result, "two": {"order": 150}})),
        bp.plots.frontier(frontier),
        bp.plots.backtest(small_backtest()),
        bp.plots.iterations(result),
        *bp.plots.study(small_study(sizes=[5, 20], methods=["nvb"], replications=2)),
    ]
    for ax in axes:
        ax.figure.canvas.draw()
        assert ax.has_data()
    np.testing.assert_array_equal(axes[0].lines[0].get_ydata(), HISTORY["a"])
    np.testing.assert_array_equal(axes[5].lines[0].get_ydata(), result.history["objective"])
