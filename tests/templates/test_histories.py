"""Ordinary tables, each simulated from a known truth, and the orders that they must give.

SEED=1 pytest ... runs them on other draws.
"""

import os

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp

SEED = int(os.environ.get("SEED", 0))


def quantile(model, name="demand", level=0.8):
    """Under q, which for demand_model is exact. Other tests refine both models."""
    scenarios = bp.fit(model).scenarios(2048)
    return np.quantile(scenarios[name], level, axis=0, method="inverted_cdf")


def counts(mean, frequency="D", start="2025-01-06"):  # a Monday
    return pd.DataFrame(
        np.random.default_rng(SEED).poisson(mean), pd.date_range(start, periods=len(mean), freq=frequency)
    )


def steady(periods, means=(20, 40, 60)):
    return np.tile(np.array(means, dtype=float), (periods, 1))


def best(mean, level=0.8):
    return np.nan_to_num(stats.poisson.ppf(level, mean))


@pytest.mark.parametrize(
    ("closed", "means"), [([6], (20, 40, 60)), ([5, 6], (20, 40)), ([2], (30,)), ([6], [0.3] * 40)]
)
def test_weekdays_written_as_zero_stay_in_the_horizon_as_zero(closed, means):
    mean = steady(84, means) * ~np.isin(np.arange(84) % 7, closed)[:, None]
    ahead = bp.fit(bp.demand_model(counts(mean), 7)).scenarios(1024)["demand_by_period"]
    assert not ahead[:, closed].any()
    assert ahead.mean(axis=0).sum() == pytest.approx(mean[:7].sum(), rel=0.15)


@pytest.mark.parametrize("series", [[0], [0, 1, 2]])
@pytest.mark.parametrize("is_open_now", [False, True])
def test_a_change_in_opening_days(series, is_open_now):
    mean, days = steady(370), np.arange(370)
    mean[np.ix_((days % 7 == 6) & ((days < 325) == is_open_now), series)] = 0
    assert quantile(bp.demand_model(counts(mean)), level=0.5)[0] == pytest.approx(20 * is_open_now, rel=0.25)


@pytest.mark.parametrize("others", [0, 1, 5])
def test_a_product_for_saturdays(others):
    mean = steady(110)
    mean[:, 0] = np.where(np.arange(110) % 7 == 5, 100, others)
    assert quantile(bp.demand_model(counts(mean), 2), "demand_by_period")[:, 0] == pytest.approx(
        best([100, others]), rel=0.15, abs=2
    )


@pytest.mark.parametrize(
    ("frequency", "periods", "ahead"), [("MS", 48, 3), ("MS", 36, 3), ("7D", 157, 12), ("D", 1095, 75)]
)
def test_a_season_opens_and_closes(frequency, periods, ahead):
    dates = pd.date_range(end="2024-11-30", periods=periods, freq=frequency)
    sales = counts(200 * dates.month.isin([12, 1]), frequency, dates[0])
    found = quantile(bp.demand_model(sales, ahead), "demand_by_period")[:, 0]
    assert 180 < found[ahead // 4] < 290 and found[-1] == 0


def test_a_few_series_have_a_season_of_their_own():
    weeks = pd.date_range("2022-01-03", periods=182, freq="7D")
    mean = 30 * np.exp(0.7 * np.outer(np.cos(2 * np.pi * (weeks.day_of_year - 196) / 365), np.arange(30) < 5))
    found = quantile(bp.demand_model(counts(mean, "7D", weeks[0])[:156], 26), "demand_by_period", 0.5)
    assert found[-1] == pytest.approx(mean[-1], rel=0.2)


def test_a_season_with_sharp_edges():
    weeks = pd.date_range(end="2024-11-30", periods=157, freq="7D")
    mean = np.column_stack([np.where(weeks.month.isin([12, 1]), 200, 5), steady(157)])
    found = quantile(bp.demand_model(counts(mean, "7D", weeks[0]), 13), "demand_by_period", 0.5)
    assert found[[3, 12], 0] == pytest.approx([200, 5], rel=0.3, abs=3)


def test_a_feast_comes_back_and_so_does_a_day_of_closure():
    dates = pd.date_range("2021-06-01", "2024-12-26")
    day = dates.strftime("%m-%d")
    mean = steady(len(dates)) * np.select([day == "12-24", day == "12-25"], [3, 0], 1)[:, None]
    found = quantile(bp.demand_model(counts(mean, "D", dates[0])[:-4], 4), "demand_by_period", 0.5)
    assert found == pytest.approx(mean[-4:], rel=0.25)


@pytest.mark.parametrize("rows", [[0], [10], [-1], [-7], [-3, -20]])
@pytest.mark.parametrize("frequency", ["D", "7D", "MS"])
def test_a_mistyped_cell_moves_nothing(rows, frequency):
    sales = counts(steady(60), frequency)
    clean = quantile(bp.demand_model(sales))
    sales.iloc[rows, 0] = 20_000
    assert quantile(bp.demand_model(sales)) == pytest.approx(clean, abs=3)


@pytest.mark.parametrize(("zeros", "horizon", "frequency"), [(21, 7, "D"), (8, 1, "7D"), (5, 1, "MS")])
def test_a_discontinued_product(zeros, horizon, frequency):
    mean = steady(84)
    mean[-zeros:, 2] = 0
    assert quantile(bp.demand_model(counts(mean, frequency), horizon))[2] < 40


def test_a_product_returns_at_its_old_level_and_the_table_says_how_soon():
    mean = steady(120, [50] * 20)
    mean[-4:, 19] = 0
    alone = bp.fit(bp.demand_model(counts(mean, "7D"))).scenarios(2048)["demand"][:, 19]
    for series in range(19):
        mean[5 * series + 5 : 5 * series + 9, series] = 0
    among_others = bp.fit(bp.demand_model(counts(mean, "7D"))).scenarios(2048)["demand"][:, 19]
    assert among_others[among_others > 0].mean() == pytest.approx(50, rel=0.1)
    assert np.mean(among_others > 0) > 2 * np.mean(alone > 0) > 0


@pytest.mark.parametrize("days", [1, 14])
def test_a_closure_is_no_lull(days):
    mean = steady(60)
    mean[-days:] = 0
    assert quantile(bp.demand_model(counts(mean)), level=0.3) == pytest.approx(best(mean[0], 0.3), rel=0.2)


@pytest.mark.parametrize(("before", "after", "periods"), [(3, 100, 8), (3, 100, 80), (100, 20, 80), (1000, 2000, 30)])
def test_a_step_in_level(before, after, periods):
    assert 0.95 * after < quantile(bp.demand_model(counts([before] * periods + [after] * 5)))[0] < 1.55 * after


@pytest.mark.parametrize(("mean", "frequency", "horizon"), [(1000, "MS", 1), (1000, "MS", 12), (100, "D", 14)])
def test_a_steady_series_has_narrow_bands(mean, frequency, horizon):
    found = quantile(bp.demand_model(counts(steady(60, [mean] * 20), frequency), horizon), level=[0.05, 0.95])
    assert 0.9 < np.diff(found, axis=0).mean() / np.ptp(best(horizon * mean, [0.05, 0.95])) < 2 - 0.7 / horizon


def test_sums_over_periods_cover_calm_and_restless_series_alike():
    rng, paces = np.random.default_rng(SEED), np.repeat([0.0, 0.08], 200)
    sales = counts(100 * np.exp(np.cumsum(rng.normal(0, paces, (128, 400)), axis=0)))
    low, high = np.quantile(bp.fit(bp.demand_model(sales[:120], 8)).scenarios(256)["demand"], [0.1, 0.9], axis=0)
    inside = ((low <= sales[120:].sum()) & (sales[120:].sum() <= high)).to_numpy().reshape(2, -1)
    assert inside.mean(axis=1) == pytest.approx([0.8, 0.8], abs=0.1)


@pytest.mark.parametrize("shock", [0.0, 0.2])
def test_sums_over_series_vary_as_their_stores_do(shock):
    shocks = np.random.default_rng(SEED).normal(-(shock**2) / 2, shock, (200, 4))
    sales = counts(30 * np.exp(shocks.repeat(15, axis=1)))
    sales.columns = pd.MultiIndex.from_product([range(4), range(15)])
    demand = bp.fit(bp.demand_model(sales)).scenarios(2048)["demand"]
    for count in (15, 60):
        assert demand[:, :count].sum(axis=1).std() == pytest.approx(sales.iloc[:, :count].sum(axis=1).std(), rel=0.2)


def test_a_drift_that_all_series_share_widens_their_total():
    """Independent drifts of the same size are the control: in a total over many series they cancel."""
    steps, sds = np.random.default_rng(SEED).normal(0, 0.04, (200, 40)), []
    for drift in (steps, steps[:, :1] * np.ones(40)):
        sales = counts(50 * np.exp(drift.cumsum(axis=0)))
        total = bp.fit(bp.demand_model(sales, 7)).scenarios(1024)["demand"].sum(axis=1)
        sds.append(total.std() / total.mean())
    to_come = 0.04 * np.linalg.norm(np.arange(1, 8)) / 7  # the sd of the mean of seven steps of a random walk
    assert sds[0] < 0.5 * to_come and 0.7 * to_come < sds[1] < 2 * to_come


def test_a_series_with_no_history_has_a_sane_mean():
    levels = np.exp(np.random.default_rng(SEED).normal(2, 1.7, 40))
    sales = counts(steady(52, levels), "7D").astype(float)
    sales[0] = np.nan
    assert (
        np.median(levels) < bp.fit(bp.demand_model(sales)).scenarios(8192)["demand"][:, 0].mean() < 2.5 * levels.mean()
    )


@pytest.mark.parametrize("told", ["index", "category", "number", "by item"])
def test_a_new_listing_starts_from_its_siblings(told):
    sizes = np.array([2, 5, 10, 30, 80, 200])
    keys = pd.MultiIndex.from_product([list("abcdef"), range(6)], names=["item", "store"])
    sales, attributes = counts(steady(40, sizes.repeat(6))).astype(float), None
    sales[[0, 35]] = np.nan
    if told in ("index", "by item"):
        sales.columns = keys
        attributes = pd.DataFrame({"size": sizes}, keys.levels[0]) if told == "by item" else None
    else:
        column = keys.get_level_values(0) if told == "category" else sizes.repeat(6) + np.arange(36) / 1000
        attributes = pd.DataFrame({"kind": column}).iloc[::-1]
    found = quantile(bp.demand_model(sales, attributes=attributes), level=0.5)
    assert found[[0, 35]] == pytest.approx([2, 200], rel=0.25, abs=1)


def priced(elasticities):
    weeks = pd.date_range("2022-01-03", periods=105, freq="7D")
    shares = np.random.default_rng(SEED + 1).choice([1, 0.9, 0.8, 0.7], (105, 30), p=[0.7, 0.1, 0.1, 0.1])
    shares[-1] = 0.7
    return counts(100 * shares**elasticities, "7D", weeks[0])[:-1], pd.DataFrame(
        shares * np.geomspace(0.5, 20, 30), weeks
    )


def test_each_product_has_its_own_elasticity():
    elasticities = np.linspace(-3, 0, 30)
    sales, prices = priced(elasticities)
    model = bp.demand_model(sales, prices=prices.iloc[::-1, ::-1])
    assert bp.fit(model).draws(256)["elasticity"].mean(axis=0) == pytest.approx(elasticities, abs=0.35)
    assert quantile(model, level=0.5) == pytest.approx(100 * 0.7**elasticities, rel=0.12)


def test_prices_passed_as_a_feature():
    sales, prices = priced(-2.0)
    assert quantile(bp.demand_model(sales, features={"price": prices}), level=0.5) == pytest.approx(204, rel=0.12)


@pytest.mark.parametrize("lift", [0, 0.1, 5, 20])
def test_a_feature_with_a_large_effect(lift):
    is_on = np.arange(121) % 15 == 0
    sales = counts(steady(121) * np.where(is_on, lift, 1)[:, None])
    found = quantile(bp.demand_model(sales[:-1], features={"event": pd.Series(is_on, sales.index)}))
    assert found == pytest.approx(best(lift * steady(1)[0]), rel=0.15, abs=2)


def test_calls_with_weekends_written_as_zero():
    calls = counts(np.outer(np.resize([200, 100, 100, 100, 100, 0, 0], 54), np.ones(6)))
    assert quantile(bp.arrival_model(calls), "arrivals") == pytest.approx(212, rel=0.07)


@pytest.mark.parametrize(("days", "blank"), [(54, 0), (12, 0), (26, np.nan)])
def test_a_short_saturday(days, blank):
    calls = counts(np.full((days, 10), 100)).astype(float)
    calls.loc[calls.index.day_of_week == 5, 5:] = blank
    found = quantile(bp.arrival_model(calls[calls.index.day_of_week < 6]), "arrivals")
    assert found[:5] == pytest.approx(108, rel=0.15) and not found[5:].any()


def test_one_early_closing_is_no_drop_in_calls():
    calls = counts(np.full((30, 10), 100))
    calls.iloc[-1, 4:] = 0
    assert quantile(bp.arrival_model(calls), "arrivals") == pytest.approx(108, rel=0.1)


@pytest.mark.parametrize(("frequency", "periods", "ahead"), [("D", 730, 28), ("D", 900, 28), ("MS", 24, 1)])
@pytest.mark.parametrize(("months", "end"), [([6, 7, 8], "05-31"), ([11, 12], "10-31"), (range(4, 10), "03-31")])
def test_a_season_opens_on_its_day_after_two_years(frequency, periods, ahead, months, end):
    dates = pd.date_range(end=f"2025-{end}", periods=periods, freq=frequency)
    mean = steady(periods, (50, 40, 60))
    mean[:, 0] *= dates.month.isin(months)
    found = quantile(bp.demand_model(counts(mean, frequency, dates[0]), ahead), level=0.3)
    assert found[0] == pytest.approx(50 * ahead, rel=0.3)


def test_a_season_that_opens_early_goes_on():
    dates = pd.date_range(end="2025-05-16", periods=1200)
    sales = counts(50 * (dates.month.isin([6, 7, 8]) | (dates > "2025-05-12")), "D", dates[0])
    assert quantile(bp.demand_model(sales, 14), level=0.5) == pytest.approx(700, rel=0.2)


def test_one_long_gap_is_no_off_season():
    mean = steady(70)
    mean[19:30, 0] = 0
    assert quantile(bp.demand_model(counts(mean, "7D"), 12), level=0.5)[0] == pytest.approx(240, rel=0.2)


@pytest.mark.parametrize("rate", [0.05, 0.15])
def test_slow_series_with_a_busy_saturday(rate):
    mean = np.outer(np.resize([1, 1, 1, 1, 1, 5, 1], 208), [rate] * 100)
    found = bp.fit(bp.demand_model(counts(mean), 2)).scenarios(512)["demand_by_period"].mean(axis=0) / rate
    assert found.mean(axis=1) == pytest.approx([5, 1], rel=0.2)
    assert np.quantile(found[0], 0.1) > 2.8


def test_a_switch_by_series_that_says_what_is_on_sale():
    is_on = np.random.default_rng(SEED).random((200, 3)) > 0.15
    is_on[-6:-1, 1], is_on[-1] = False, [False, True, True]
    sales = counts(steady(200) * is_on)
    model = bp.demand_model(sales[:-1], features={"listed": pd.DataFrame(is_on, sales.index)})
    assert quantile(model, level=0.5) == pytest.approx([0, 40, 60], rel=0.2)


@pytest.mark.parametrize(("mean", "stock", "unit"), [(2, 1, 1), (5, 3, 1), (20, 15, 1), (100, 88, 1), (100, 88, 0.3)])
def test_demand_behind_sales_that_nearly_always_sell_out(mean, stock, unit):
    demand = counts(steady(120, [mean] * 30))
    model = bp.demand_model(demand.clip(upper=stock) * unit, stockouts=demand >= stock)
    assert bp.fit(model).scenarios(256)["demand"].mean() == pytest.approx(mean * unit, rel=0.1)


def test_one_weighed_product_leaves_the_counted_ones_as_they_were():
    is_on = np.arange(201) % 4 == 0
    sales = counts(steady(201, [0.3] * 30) * np.where(is_on, 4, 1)[:, None])
    sales["cheese"] = np.random.default_rng(SEED).gamma(25, 0.1, 201) * np.where(is_on, 4, 1)
    posterior = bp.fit(bp.demand_model(sales[:-1], features={"offer": pd.Series(is_on, sales.index)}))
    demand = posterior.scenarios(1024)["demand"]
    assert not (demand[:, :30] % 1).any() and demand[:, :30].mean() == pytest.approx(1.2, rel=0.15)
    assert np.quantile(demand[:, 30], [0.1, 0.9]) == pytest.approx(stats.gamma.ppf([0.1, 0.9], 25, scale=0.4), rel=0.15)


@pytest.mark.parametrize("code", [-999, 9999])
def test_a_mistyped_feature_keeps_its_effect(code):
    warmth = np.append(np.random.default_rng(SEED).normal(15, 7, 200), 28)
    sales = counts(steady(201) * np.exp(0.05 * (warmth[:, None] - 15)))
    warmth[50] = code
    found = quantile(bp.demand_model(sales[:-1], features={"warmth": pd.Series(warmth, sales.index)}), level=0.5)
    assert found == pytest.approx(steady(1)[0] * np.exp(0.65), rel=0.15)


@pytest.mark.parametrize(
    ("rows", "written", "calls"), [([-2], 10_000, 108), (slice(-10, None), 0, 0), (slice(None), np.nan, 0)]
)
def test_an_interval_that_is_mistyped_or_closed(rows, written, calls):
    table = counts(np.full((30, 8), 100)).astype(float)
    table.iloc[rows, -1] = written
    assert quantile(bp.arrival_model(table), "arrivals") == pytest.approx([108] * 7 + [calls], rel=0.1)


def test_a_shared_drift_too_faint_for_one_series_still_widens_the_total():
    rng, scores = np.random.default_rng(SEED), []
    for _ in range(30):
        sales = pd.DataFrame(rng.poisson(30 * np.exp(rng.normal(0, 0.005, (107, 1)).cumsum(axis=0)), (107, 200)))
        total = bp.fit(bp.demand_model(sales[:100], 7)).scenarios(64)["demand"].sum(axis=1)
        scores.append((sales[100:].sum(axis=None) - total.mean()) / total.std())
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.5
