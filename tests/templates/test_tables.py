"""Calendars, long tables and other libraries' tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bpsp_opt as bp
from bpsp_opt.history import History

DAYS = pd.date_range("2021-01-01", "2026-12-31")
MONTHS = pd.date_range("2021-01-01", periods=60, freq="MS")


def weeks_apart(weeks, first="2020-07-05"):
    return pd.Timestamp(first) + pd.to_timedelta(7 * (np.cumsum(weeks) - weeks), "D")


def table(index):
    return pd.DataFrame(np.random.default_rng(0).poisson(50, (len(index), 2)), index, ["a", "b"])


CALENDARS = {
    "4-4-5": weeks_apart(np.tile([4, 4, 5], 20)),
    "4-5-4": weeks_apart(np.tile([4, 5, 4], 20)),
    "5-4-4": weeks_apart(np.tile([5, 4, 4], 20)),
    "4-4-5 with a 53rd week": weeks_apart(np.tile([4, 4, 5], 20) + (np.arange(60) == 23)),
    "4-5-4 with a 53rd week": weeks_apart(np.tile([4, 5, 4], 20) + (np.arange(60) == 11)),
    "13 periods": weeks_apart(np.full(60, 4)),
    "13 periods with a 53rd week": weeks_apart(4 + (np.arange(60) == 25)),
    "fiscal quarters": weeks_apart(13 + (np.arange(60) == 7))[:20],
    "half-months": DAYS[DAYS.day.isin([1, 16])],
    "1st and 15th": DAYS[DAYS.day.isin([1, 15])],
    "ends of half-months": DAYS[(DAYS.day == 15) | DAYS.is_month_end],
    "5th and 20th": DAYS[DAYS.day.isin([5, 20])],
    "15th and 30th": DAYS[(DAYS.day == 15) | (DAYS.day == np.minimum(30, DAYS.days_in_month))],
    "four weeks a month": DAYS[DAYS.day.isin([1, 8, 15, 22])],
    "five weeks a month": DAYS[DAYS.day.isin([1, 8, 15, 22, 29])],
    "ends of weeks of months": DAYS[DAYS.day.isin([7, 14, 21]) | DAYS.is_month_end],
    "thirds of months": DAYS[DAYS.day.isin([1, 11, 21])],
    "53 weeks from 1 January": DAYS[DAYS.day_of_year % 7 == 1],
    "52 weeks from 1 January": DAYS[(DAYS.day_of_year % 7 == 1) & (DAYS.day_of_year < 365)],
    "weeks cut at the new year": DAYS[(DAYS.day_of_week == 0) | DAYS.is_year_start],
    "fortnights": DAYS[::14],
    "every third day": DAYS[::3],
    "every 30 days": DAYS[::30],
}


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("missing", [[], [5, 9]])
def test_a_calendar_keeps_its_rows_and_goes_on(name, missing):
    dates = CALENDARS[name][:160]
    kept = History(table(dates[:-4]).drop(dates[missing]))
    assert list(kept.table.index.append(kept.following(4))) == list(dates)
    assert list(np.flatnonzero(kept.table["a"].isna())) == missing


@pytest.mark.parametrize(
    "stamps",
    [
        MONTHS + pd.Timedelta(days=14),
        MONTHS + pd.offsets.BMonthEnd(),
        MONTHS + pd.offsets.BDay(0),
        MONTHS + pd.offsets.LastWeekOfMonth(weekday=4),
        pd.date_range("2021-01-01", periods=60, freq="WOM-1MON"),
        MONTHS + pd.to_timedelta(np.random.default_rng(0).integers(0, 28, 60), "D"),
        MONTHS + pd.to_timedelta(np.random.default_rng(0).integers(-2, 3, 60), "D"),
        *(MONTHS.strftime(f) for f in ("%b-%y", "%b %y", "%B %Y", "%y-%b", "%Y %b", "%m/%Y", "%YM%m", "%b '%y")),
        pd.MultiIndex.from_arrays([MONTHS.year, MONTHS.month_name()]),
    ],
)
@pytest.mark.parametrize("count", [14, 60])
def test_months_however_they_are_stamped(stamps, count):
    pd.testing.assert_frame_equal(bp.tidy_history(table(stamps[:count])), bp.tidy_history(table(MONTHS[:count])))


@pytest.mark.parametrize("day", [0, 14])
@pytest.mark.parametrize("rows", [MONTHS.month.isin([6, 7, 8]), MONTHS.month.isin([11, 12]), [1, 2]])
def test_a_few_months_of_each_year_are_months(day, rows):
    kept = History(table(MONTHS[rows] + pd.Timedelta(days=day)))
    assert kept.season == 12 and list(kept.table.dropna().index) == list(MONTHS[rows])


@pytest.mark.parametrize("name", ["half-months", "ends of half-months", "5th and 20th"])
@pytest.mark.parametrize("roll", [pd.offsets.BDay().rollback, pd.offsets.BDay().rollforward])
def test_half_months_stamped_on_working_days(name, roll):
    dates = CALENDARS[name][:40]
    pd.testing.assert_frame_equal(bp.tidy_history(table(dates.map(roll))), bp.tidy_history(table(dates)))


def test_a_stray_zero_in_a_list_of_sales_leaves_the_other_days_zero():
    wide = pd.DataFrame(np.random.default_rng(0).poisson([0.3, 5, 30], (90, 3)), DAYS[:90].rename("day"), list("abc"))
    rows = wide.reset_index().melt("day")
    rows = pd.concat([rows.query("value > 0"), rows.query("value == 0").head(1)])
    np.testing.assert_array_equal(bp.tidy_history(rows, date="day", series="variable", value="value"), wide)


def test_a_week_whose_stamp_slips_after_a_holiday():
    mondays = pd.date_range("2024-01-08", periods=30, freq="7D")
    slipped = mondays + pd.to_timedelta(np.isin(np.arange(30), (3, 17, 29)) * 1, "D")
    pd.testing.assert_frame_equal(bp.tidy_history(table(slipped)), bp.tidy_history(table(mondays)))


@pytest.mark.parametrize("weekdays", [(0, 2, 4), (1, 4), (5, 6)])
def test_a_shop_that_opens_on_some_weekdays_is_daily(weekdays):
    dates = DAYS[DAYS.day_of_week.isin(weekdays)][:40]
    assert list(History(table(dates[:-3])).following(3)) == list(dates[-3:])


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (DAYS[:40].strftime("%b-%d"), "may be days"),
        (DAYS[:365].strftime("%d-%b"), "may be days"),
        (MONTHS[:12].strftime("%b-%d"), "may be days"),
        (MONTHS[:12].strftime("%B"), "no year"),
        (DAYS[np.cumsum([0, 9, 17, 4, 12, 20, 6, 11])], "fits no calendar"),
    ],
)
def test_a_calendar_that_would_be_a_guess_is_refused(labels, words):
    with pytest.raises(bp.DataError, match=words):
        bp.tidy_history(table(labels))


@pytest.mark.parametrize("at_ends", [False, True])
@pytest.mark.parametrize("count", [12, 13, 14])
def test_demand_follows_the_length_of_a_fiscal_month(at_ends, count):
    weeks = np.tile([4, 4, 5], 6)
    stamps = weeks_apart(weeks) + pd.to_timedelta(at_ends * (7 * weeks - 1), "D")
    sales = pd.Series(np.random.default_rng(0).poisson(1000 * weeks), stamps)
    ahead = bp.fit(bp.demand_model(sales[:count], 3)).scenarios(512)["demand_by_period"]
    np.testing.assert_allclose(ahead.mean(axis=0)[:, 0], 1000 * weeks[count : count + 3], rtol=0.05)


def test_a_week_of_one_day_is_no_collapse():
    dates = CALENDARS["53 weeks from 1 January"][:108]
    sales = pd.Series(np.random.default_rng(0).poisson(100 * np.diff(dates).astype("m8[D]").astype(int)), dates[:-1])
    ahead = bp.fit(bp.demand_model(sales[:105], 2)).scenarios(512)["demand_by_period"]
    assert np.median(ahead, axis=0)[:, 0] == pytest.approx([100, 700], rel=0.15)


def test_a_daily_feature_is_not_sampled_for_a_weekly_history():
    with pytest.raises(bp.DataError, match="Resample"):
        bp.demand_model(table(DAYS[:140:7]), features={"promotion": pd.Series(0, DAYS)})


WIDE = pd.DataFrame(
    np.random.default_rng(0).poisson(2, (30, 4)),
    DAYS[:30],
    pd.MultiIndex.from_product([["north", "south"], [7, 12]], names=["store", "item"]),
)
LONG = WIDE.rename_axis("day").stack([0, 1], future_stack=True).rename("units").reset_index()
NAMES = {"date": "day", "series": ["store", "item"], "value": "units"}


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.booleans())
def test_transactions_add_up_and_days_without_any_are_zero(seed, as_text):
    rng, rows = np.random.default_rng(seed), LONG.loc[LONG.index.repeat(LONG["units"])].assign(units=1)
    rows["day"] += pd.to_timedelta(rng.integers(8 * 60, 20 * 60, len(rows)), "min")
    rows = rows.assign(day=rows["day"].astype(str)) if as_text else rows
    pd.testing.assert_frame_equal(
        bp.tidy_history(rows.sample(frac=1, random_state=seed), **NAMES), bp.tidy_history(WIDE)
    )


@pytest.mark.parametrize(
    "untidy",
    [
        lambda t: t[t.columns[::-1]].assign(note="x"),
        lambda t: t.set_index(["day", "store"]),
        lambda t: t.convert_dtypes(),
        lambda t: t.astype({"store": pd.CategoricalDtype(["south", "west", "north"])}),
        lambda t: t.assign(day=t["day"].dt.strftime("%d.%m.%Y")).reindex(range(-1, len(t))).astype({"item": "Int64"}),
    ],
)
def test_long_tables_as_people_keep_them(untidy):
    pd.testing.assert_frame_equal(bp.tidy_history(untidy(LONG), **NAMES), bp.tidy_history(WIDE))


def test_a_long_table_that_records_zeros_leaves_out_only_the_unknown():
    found = bp.tidy_history(LONG.drop([0, 4]), **NAMES)
    assert found.isna().sum().tolist() == [2, 0, 0, 0]


def test_a_log_of_a_slow_item_is_daily_and_a_closed_weekday_stays_blank():
    slow = pd.DataFrame({"day": DAYS[[0, 9, 26, 30, 42, 62, 68, 79]], "units": 1})
    assert bp.tidy_history(slow, date="day", value="units")["units"].value_counts().to_dict() == {0: 72, 1: 8}
    busy = bp.tidy_history(LONG.query("units > 0 and day.dt.day_of_week < 6"), **NAMES)
    assert (busy.isna().all(axis=1) == (busy.index.day_of_week == 6)).all()


@pytest.mark.parametrize("call", [bp.tidy_history, bp.demand_model, bp.arrival_model])
@pytest.mark.parametrize(
    "rows",
    [
        LONG,
        LONG.astype({"day": str}),
        LONG.set_index("day"),
        LONG.set_index(["day", "store", "item"]),
        LONG.drop(columns="store").set_index("day"),
        pd.DataFrame({"week": LONG["day"].dt.day, "item": LONG["item"], "units": LONG["units"]}),
    ],
)
def test_a_long_table_is_told_how_to_name_its_columns(call, rows):
    with pytest.raises(bp.DataError, match=r"tidy_history\(table, date=.*series=.*value="):
        call(rows)


@pytest.mark.parametrize(
    ("rows", "names", "words"),
    [
        (LONG, {"value": "qty"}, "'qty'.*'units'"),
        (LONG, {"series": "day"}, "different columns"),
        (LONG.assign(price=1), {"value": None}, "value="),
        (LONG.replace("south", "Total"), {}, "totals"),
        (LONG.replace("south", None), {}, "no 'store'"),
        (LONG.astype({"units": object}).replace({"units": {3: "n/a"}}), {}, "'n/a'"),
    ],
)
def test_a_wrong_long_table_is_refused(rows, names, words):
    with pytest.raises(bp.DataError, match=words):
        bp.tidy_history(rows, **NAMES | names)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_other_libraries_tables(library):
    pytest.importorskip("pyarrow")
    module = pytest.importorskip(library)
    convert, wide = module.from_pandas if library == "polars" else module.table, table(DAYS[:30])
    pd.testing.assert_frame_equal(bp.tidy_history(convert(LONG), **NAMES), bp.tidy_history(WIDE))
    numbered = wide.assign(week=range(1, 31)).convert_dtypes(dtype_backend="pyarrow").set_index("week")
    assert bp.tidy_history(numbered).loc[30].tolist() == wide.iloc[-1].tolist()
    foreign = convert(wide.rename_axis("day").reset_index())
    pd.testing.assert_frame_equal(bp.tidy_history(foreign), bp.tidy_history(wide))
    scenarios = bp.Scenarios({"d": convert(wide.reset_index(drop=True))})
    assert scenarios["d"].tolist() == wide.to_numpy().tolist() and list(scenarios.labels["d"][0]) == ["a", "b"]


def test_an_xarrays_coordinates_are_labels():
    xr = pytest.importorskip("xarray")
    sales = xr.DataArray(np.tile([45, 20], (30, 1)), dims=("day", "item"), coords={"item": ["b", "a"]})
    model = bp.Model()
    model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 0.1), labels=["a", "b"])), sales)
    assert bp.fit(model).summary()["mean"]["rate[a]"] == pytest.approx(602 / 30.1, rel=0.01)
    assert list(bp.Scenarios({"d": sales}).labels["d"][0]) == ["b", "a"]
    assert bp.tidy_history(sales.assign_coords(day=DAYS[:30])).loc["2021-01-30", "a"] == 20
