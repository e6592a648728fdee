import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.history import History
from tests import public_data

DATES = pd.date_range("2024-01-01", periods=57)
WEEK = np.array([0.7, 0.8, 0.9, 1.0, 1.3, 1.6, 0.7])
PROMOTION = pd.Series(np.arange(57) % 5 == 1, DATES)
MEAN = np.outer(WEEK[DATES.day_of_week] * (1 + PROMOTION), [4, 12, 40, 25])
SALES = pd.DataFrame(np.random.default_rng(0).poisson(MEAN), DATES, ["é", "b c", "=d", "<e>"]).iloc[:-1]
WITH_TOTALS = pd.DataFrame(np.vstack([SALES, SALES.sum()]))


def mean_demand(history, name="demand", **options):
    scenarios = bp.fit(bp.demand_model(history, **options)).scenarios(2048)
    return pd.DataFrame(np.atleast_2d(scenarios[name].mean(axis=0)), columns=scenarios.labels[name][-1]).squeeze(axis=0)


def test_weekdays_and_features_are_learnt():
    np.testing.assert_allclose(mean_demand(SALES, features={"promotion": PROMOTION}), MEAN[-1], rtol=0.15)
    by_period = mean_demand(SALES, "demand_by_period", horizon=7)
    np.testing.assert_allclose(by_period.sum(axis=1) / by_period.sum().sum(), WEEK / WEEK.sum(), rtol=0.25)
    np.testing.assert_allclose(by_period.sum(), mean_demand(SALES, horizon=7))


def test_a_level_that_has_moved_is_followed():
    rng, dates = np.random.default_rng(0), pd.date_range("2024-01-01", periods=200)
    level = 30 * np.exp(np.cumsum(rng.normal(0, 0.05, (200, 30)), axis=0))
    error = np.log(mean_demand(pd.DataFrame(rng.poisson(level), dates)) / level[-1])
    assert error.std() < 0.4 * np.log(level.mean(axis=0) / level[-1]).std()


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_priors_follow_the_scale_of_continuous_sales(scale):
    sales = SALES + np.random.default_rng(0).random(SALES.shape)
    np.testing.assert_allclose(mean_demand(sales * scale) / scale, mean_demand(sales), rtol=0.01)


def test_stock_outs_are_censoring():
    demand = pd.DataFrame(
        np.random.default_rng(0).negative_binomial(10, 1 / 3, (90, 6)), pd.date_range("2024-01-01", periods=90)
    )
    sales, out = demand.clip(upper=20), demand >= 20
    assert mean_demand(sales, horizon=7, stockouts=out.iloc[::-1, ::-1]).mean() / 7 == pytest.approx(20, rel=0.05)
    assert mean_demand(sales, horizon=7).mean() / 7 < 18


def test_new_dead_constant_and_closed():
    sales = SALES.assign(
        new=np.where(np.arange(56) > 52, 20, np.nan),
        unlisted=np.nan,
        never=0,
        same=10,
        dead=np.where(np.arange(56) < 30, 15, 0),
    )
    found = mean_demand(sales, horizon=7) / 7
    assert (
        10 < found["new"] < 30
        and 0 < found["unlisted"] < np.inf
        and found["never"] < 0.3
        and 8 < found["same"] < 12
        and found["dead"] < 3
    )
    closed = SALES.mask(SALES.index.to_series() == DATES[50], 0)
    pd.testing.assert_series_equal(mean_demand(closed), mean_demand(SALES.drop(DATES[50])))


@pytest.mark.parametrize(
    "table", [SALES.iloc[:1], SALES.iloc[:2, :1], 0 * SALES, SALES["b c"], SALES.reset_index(drop=True)]
)
def test_very_little_is_enough(table):
    scenarios = bp.fit(bp.demand_model(table)).refine().scenarios(256)
    assert np.all(np.median(scenarios["demand"], axis=0) <= 2 * table.max(axis=0) + 1)


@pytest.mark.parametrize(
    ("frequency", "season", "following"),
    [
        ("D", 7, "2024-01-31"),
        ("B", 7, "2024-02-12"),
        ("W-MON", 52, "2024-07-29"),
        ("MS", 12, "2026-07-01"),
        ("ME", 12, "2026-07-01"),
        ("QS", 4, "2031-07-01"),
    ],
)
def test_calendars(frequency, season, following):
    table = SALES.iloc[:30].set_axis(pd.date_range("2024-01-01", periods=30, freq=frequency))
    kept = History(table.drop(table.index[[3, 4]]))
    assert (kept.season, kept.following(1)[0], kept.table.count().max()) == (season, pd.Timestamp(following), 28)
    assert mean_demand(table, "demand_by_period", horizon=3).shape == (3, 4)


@pytest.mark.parametrize(
    "untidy",
    [
        lambda t: t.sample(frac=1, random_state=0),
        lambda t: t.to_period("D"),
        lambda t: t.tz_localize("Europe/Berlin"),
        lambda t: t.astype("Int64"),
        lambda t: t.astype(object),
        lambda t: t.set_axis(t.index.date),
        *(
            lambda t, f=f: t.set_axis(t.index.strftime(f))
            for f in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%d %b %Y", "%Y-%m-%d 00:00", "%Y%m%d")
        ),
        lambda t: t.set_axis(t.index.strftime("%Y%m%d").astype(int)),
        lambda t: pd.read_csv(io.StringIO(t.to_csv().replace("\n", ",\n") + ",,,,,\n,,,,,\n"), index_col=0),
    ],
)
def test_tables_as_people_keep_them(untidy):
    pd.testing.assert_frame_equal(History(untidy(SALES)).table, History(SALES).table, check_column_type=False)


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (pd.concat([SALES, SALES.iloc[:1]]), {}, "duplicate dates: '2024-01-01'"),
        (SALES.iloc[:10].set_axis(DATES[:10].strftime("%d/%m/%Y")), {}, "ambiguous"),
        (WITH_TOTALS.set_axis([*DATES[:-1], "Total"]), {}, "totals row"),
        (WITH_TOTALS.set_axis([*DATES[:-1], None]), {}, "totals"),
        (WITH_TOTALS, {}, "totals row"),
        (SALES.assign(Total=SALES.sum(axis=1)), {}, "sum of the others"),
        (SALES.reset_index(), {}, "dates belong in the index"),
        (SALES.set_axis(range(45292, 45292 + 56)), {}, "serial dates"),
        (SALES - 3, {}, "negative"),
        (SALES.rename(index={DATES[0]: pd.Timestamp("1924-01-01")}), {}, "mistyped"),
        (SALES.set_axis(pd.date_range("2024-01-01", periods=56, freq="h")), {}, "several rows in one day"),
        (SALES.iloc[:0], {}, "no data"),
        (SALES.to_numpy(), {}, "DataFrame"),
        (SALES, {"features": {"promotion": PROMOTION.iloc[:-1]}}, "'promotion' does not cover the horizon.*2024-02-26"),
        (SALES, {"features": {"price": SALES.iloc[:, :2]}}, "lacks the series"),
        (SALES, {"stockouts": SALES}, "True or False"),
        (SALES, {"horizon": 0}, "horizon"),
        (pd.read_csv(io.StringIO(SALES.to_csv(sep=";")), index_col=0), {}, "sep="),
    ],
)
def test_what_is_ambiguous_is_refused(table, options, words):
    with pytest.raises(bp.Error, match=words):
        bp.demand_model(table, **options)


def test_features_in_another_order():
    price = pd.DataFrame(np.random.default_rng(0).random((57, 4)), DATES, SALES.columns)
    pd.testing.assert_series_equal(
        mean_demand(SALES, features={"p": price.iloc[::-1, ::-1]}), mean_demand(SALES, features={"p": price})
    )


def test_it_runs_on_real_stock_outs():
    rows = pd.read_csv(public_data.path("freshretail_daily_stockouts.csv")).query("store_id == 0")
    sales, hours = (
        rows.pivot(index="date", columns="product_id", values=name) for name in ("sales", "stockout_hours_6_22")
    )
    assert 1.05 < mean_demand(sales, stockouts=hours > 0).sum() / mean_demand(sales).sum() < 2


def test_arrivals_cover_their_own_kind_of_truth():
    rng, dates = np.random.default_rng(0), pd.bdate_range("2024-01-01", periods=31)
    expected = np.outer(np.array([1.3, 1, 1, 1, 0.9])[dates.day_of_week], 200 + 300 * np.sin(np.linspace(0, 3, 12)))
    calls = pd.DataFrame(
        rng.poisson(expected * np.exp(rng.normal(0, 0.08, (31, 1)))), dates, [f"{h}:00" for h in range(8, 20)]
    )
    scenarios = bp.fit(bp.arrival_model(calls.iloc[:-1])).refine().scenarios(4096)
    assert list(scenarios.labels["rate"][0]) == list(calls.columns)
    np.testing.assert_allclose(scenarios["rate"].mean(axis=0), expected[-1], rtol=0.1)
    assert np.log(scenarios["arrivals"].sum(axis=1)).std() == pytest.approx(0.08 * stats.t.std(20), rel=0.35)


def test_zeros_before_a_launch_are_not_demand():
    launched = SALES.assign(new=np.where(np.arange(56) < 48, 0, SALES["b c"]))
    unlisted = SALES.assign(new=np.where(np.arange(56) < 48, np.nan, SALES["b c"]))
    np.testing.assert_allclose(mean_demand(launched), mean_demand(unlisted), rtol=0.05)


def test_a_slow_series_sells_in_its_packs():
    slow = pd.DataFrame(np.random.default_rng(0).poisson(0.4, (56, 4)), DATES[:-1])
    packed, single = (bp.fit(bp.demand_model(t)).scenarios(256)["demand"] for t in (slow * [1, 6, 1, 250], slow))
    np.testing.assert_array_equal(packed, single * [1, 6, 1, 250])


def test_a_shared_trend_is_carried_forward_and_then_fades():
    months = pd.date_range("2020", periods=37, freq="MS")
    mean = 50 * np.exp(0.03 * np.arange(37))[:, None] * np.ones(20)
    sales = pd.DataFrame(np.random.default_rng(0).poisson(mean), months).iloc[:-1]
    ahead = bp.fit(bp.demand_model(sales, horizon=240)).scenarios(256)["demand_by_period"]
    median = np.median(ahead.mean(axis=2), axis=0)
    assert median[0] == pytest.approx(mean[-1, 0], rel=0.05)
    assert 1.15 < median[12] / median[0] < 1.5 and median[-1] / median[0] < 4


def test_the_exact_posterior_of_two_months_of_arrivals():
    rng, profile = np.random.default_rng(0), 300 + 1200 * np.sin(np.linspace(0, 3, 28)) ** 2
    calls = pd.DataFrame(
        rng.poisson(profile * rng.lognormal(0, 0.05, (40, 1))), pd.bdate_range("2025-03-03", periods=40)
    )
    rate = bp.fit(bp.arrival_model(calls)).refine().scenarios(512)["rate"]
    np.testing.assert_allclose(rate.mean(axis=0), profile, rtol=0.08)
