"""`bp.replenishment`, against dynamic programs and a shelf kept unit by unit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson

import bpsp_opt as bp

ITEMS = pd.DataFrame(
    {
        "holding": [0.1, 0.2, 0.1, 0.3],
        "shortage": [2, 3, 1, 4],
        "lead_time": [0, 1, 2, 0],
        "pack": [6, 1, 4, 0],
        "minimum": [0, 10, 0, 0],
        "price": [2, 3, 1, 5],
        "order_cost": [0, 0, 3, 0],
        "shelf_life": [np.nan, 2, np.nan, 1],
    },
    ["tea", "milk", "007", "bread"],
)
RATES, ON_HAND = np.array([8, 5, 3, 6]), pd.Series([3, 12, 0, 0], ITEMS.index)
ON_ORDER = pd.DataFrame({"007": [4, 8]})


def paths(rates, periods, count=400, labels=None):
    demand = np.random.default_rng(0).poisson(rates, (count, periods, np.size(rates)))
    return bp.Scenarios({"demand_by_period": demand}, labels={"demand_by_period": (None, labels)})


def shelf(item, on_hand, due, orders, demands, backorders=False):
    """Each period's stock, shortage and waste. A delivery is a list of its units and its last period."""
    life = np.inf if np.isnan(item.shelf_life) else item.shelf_life
    deliveries, waiting, rows = [[on_hand, life - 1]], 0, []
    for t, demand in enumerate(demands):
        arriving = (due[t] if t < len(due) else 0) + (orders[t - int(item.lead_time)] if t >= item.lead_time else 0)
        deliveries.append([arriving, t + life - 1])
        short = demand + waiting
        for delivery in deliveries:
            taken = min(short, delivery[0])
            delivery[0], short = delivery[0] - taken, short - taken
        waste = sum(units for units, last in deliveries if last <= t)
        deliveries, waiting = [each for each in deliveries if each[1] > t], short * backorders
        rows.append((sum(units for units, _ in deliveries), short, waste))
    return np.transpose(rows)


@pytest.mark.parametrize("backorders", [False, True])
def test_every_path_keeps_to_packs_minimums_shelf_lives_and_the_budget(backorders):
    problem = bp.replenishment(ITEMS, ON_HAND, ON_ORDER, budget=65, backorders=backorders)
    scenarios = paths(RATES, problem.periods, labels=ITEMS.index)
    result = bp.solve(problem, scenarios)
    run = result.simulate()
    orders = run["order"]
    np.testing.assert_array_equal(orders[0, 0], result.decision["order"])
    assert 60 < (orders @ ITEMS["price"].to_numpy()).max() <= 65 + 1e-6
    assert not (orders[..., 0] % 6).any() and not (orders[..., 2] % 4).any()
    assert orders[..., 1][orders[..., 1] > 0].min() >= 10
    for i, item in enumerate(ITEMS.itertuples()):
        for path in range(20):
            demand, due = scenarios["demand_by_period"][path, :, i], ON_ORDER.get(item.Index, [])
            kept = shelf(item, ON_HAND.iloc[i], due, orders[path, :, i], demand, backorders)
            np.testing.assert_allclose([run[name][path, :, i] for name in ("stock", "short", "waste")], kept, atol=1e-6)


@cache
def long_run(rate, shortage, lead, pack, order_cost, most=90):
    """With lost sales, by value iteration: what each order costs beyond the best, by stock; and a period's cost."""
    stock, orders, units = np.arange(most)[:, None], np.arange(0, most // 2, pack), np.arange(most)
    chances, left = poisson.pmf(units, rate), (stock - units).clip(0)
    costs, later = (left + shortage * (units - stock).clip(0)) @ chances, np.zeros(most)
    for _ in range(200):
        if lead:
            by_order = costs[:, None] + later[(left[:, None] + orders[:, None]).clip(max=most - 1)] @ chances
        else:
            by_order = (costs + later[left] @ chances)[(stock + orders).clip(max=most - 1)]
        by_order += order_cost * (orders > 0)
        best = by_order.min(axis=1)
        each, later = best[0] - later[0], (best + later) / 2 - (best[0] + later[0]) / 2
    return by_order - best[:, None], each


@pytest.mark.parametrize(
    "case",
    [(5, 9, 0, 1, 0), (5, 19, 1, 1, 0), (5, 4, 1, 6, 0), (0.5, 19, 1, 4, 0), (6, 9, 0, 1, 40), (4, 19, 1, 2, 25)],
)
def test_ordering_so_in_every_period_is_near_the_long_run_optimum(case):
    """One item stands for each level of stock. Their orders are a rule, whose long-run cost is then exact."""
    rate, shortage, lead, pack, order_cost = case
    levels, (regrets, least) = np.arange(45), long_run(*case)
    row = {"holding": 1, "shortage": shortage, "lead_time": lead, "pack": pack, "order_cost": order_cost}
    problem = bp.replenishment(pd.DataFrame(row, levels), pd.Series(levels))
    orders = bp.solve(problem, paths([rate] * len(levels), problem.periods, 1000)).decision["order"].to_numpy(int)
    left = (levels[:, None] + (0 if lead else orders[:, None]) - np.arange(90)).clip(0)
    following = (left + (orders[:, None] if lead else 0)).clip(max=levels[-1])
    moves = np.array([np.bincount(each, poisson.pmf(np.arange(90), rate), len(levels)) for each in following])
    shares = np.linalg.matrix_power((moves + np.eye(len(levels))) / 2, 2000)[0]
    assert shares @ regrets[levels, orders // pack] <= 0.03 * least


def test_the_table_may_come_in_any_order_and_dtype():
    scenarios = paths(RATES, 6, labels=ITEMS.index)
    tidy = bp.solve(bp.replenishment(ITEMS, ON_HAND, ON_ORDER, budget=65), scenarios).decision["order"]
    messy = ITEMS.iloc[::-1, ::-1].convert_dtypes().rename(columns={"lead_time": "Lead time"}).assign(supplier="Acme")
    found = bp.solve(bp.replenishment(messy, ON_HAND.to_dict(), ON_ORDER[::-1], budget=65), scenarios)
    pd.testing.assert_series_equal(found.decision["order"][tidy.index], tidy)


def test_money_may_be_in_any_unit():
    scenarios, money = paths(RATES, 6, labels=ITEMS.index), ["holding", "shortage", "price", "order_cost"]
    one, other = (
        bp.solve(bp.replenishment(ITEMS.assign(**ITEMS[money] * unit), ON_HAND, budget=65 * unit), scenarios)
        for unit in (1, 2.0**20)
    )
    pd.testing.assert_series_equal(one.decision["order"], other.decision["order"])
    assert other.value == pytest.approx(one.value * 2.0**20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"items": ITEMS.drop(columns="holding")}, "lacks the columns .*holding"),
        ({"items": ITEMS.rename(columns={"pack": "pack_size"})}, "'pack_size', but no 'pack'"),
        ({"items": ITEMS.assign(lead_time=[0, 1.5, 0, 0])}, "lead_time.*milk.*whole periods"),
        ({"items": pd.concat([ITEMS, ITEMS[:1]])}, "tea.* more than once"),
        ({"on_hand": ON_HAND[1:]}, "tea.* not in `on_hand`"),
        ({"on_hand": -ON_HAND}, "only backorders"),
        ({"on_order": ON_ORDER.set_axis([0, 2])}, "skip or repeat"),
        ({"on_order": ON_ORDER.T}, "periods x series"),
        ({"periods": 2}, "periods"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(bp.Error, match=message):
        bp.replenishment(**{"items": ITEMS} | arguments)


def test_a_backtest_carries_the_stock():
    weeks = pd.date_range("2026-01-05", periods=24, freq="7D")
    sales = pd.DataFrame(np.random.default_rng(3).poisson(RATES, (24, 4)), weeks, ITEMS.index)
    problem, steady = bp.replenishment(ITEMS, ON_HAND, ON_ORDER), pd.Series([6, 10, 4, 5.5], ITEMS.index)
    found = bp.backtest(problem, sales, 4, policies={"standing order": lambda past: steady}, sold=True, n_scenarios=256)
    assert list(found.values) == ["model", "order-up-to", "standing order"]
    for name in found.values:
        costs, lost = 0, 0
        for item in ITEMS.itertuples():
            orders = np.array([each[name]["order"][item.Index] for each in found.decisions.values()])
            due, demand = ON_ORDER.get(item.Index, []), sales[item.Index].iloc[-4:]
            stock, short, waste = shelf(item, ON_HAND[item.Index], due, orders, demand)
            costs += item.holding * (stock + waste) + item.shortage * short + item.price * waste
            costs, lost = costs + item.order_cost * (orders > 0), lost + short.sum()
        np.testing.assert_allclose(found.values[name], costs)
        assert found.table.loc[name, "fill_rate"] == pytest.approx(1 - lost / sales.iloc[-4:].to_numpy().sum())
    drawn = [bar.lines[0].get_xydata()[0] for bar in bp.plots.service(found).containers]
    np.testing.assert_allclose(drawn, found.table[["fill_rate", "value"]] * [100, 1])


def test_the_stock_plot_has_the_median_of_the_paths():
    result = bp.solve(bp.replenishment(ITEMS, ON_HAND), paths(RATES, 6, 401, ITEMS.index))
    median = np.median(result.simulate()["stock"][..., 0], axis=0)
    np.testing.assert_allclose(bp.plots.stock(result, "tea").lines[0].get_ydata(), median, atol=0.5)
