"""The manual's code and the examples, run as a user would run them."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests import public_data
from tests.printed import shows

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))) if "```python" in page.read_text()
]


def run(*arguments, folder):
    finished = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning:bpsp_opt", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_shows(page, tmp_path):
    text = page.read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))
    for module in re.findall(r"^(?:import|from) (pymc|numpyro|mpisppy)", code, re.M):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    (tmp_path / "page.py").write_text(code)
    printed = run("page.py", folder=tmp_path)
    for shown in re.findall(r"```text\n(.*?)```", text, re.S):
        assert shows(printed, shown), f"The page shows\n{shown}\nbut its code printed\n{printed}"


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        ("order 6  value 27.192 +/- 0.0086", True),
        ("value 27.4 +/- 0.02 on 16,384", True),
        ("order 7", False),
        ("order 7.0", False),
        ("value 28.2", False),
        ("value -27.192", False),
        ("27.192 +/- 0.09", False),
        ("on 4,096", False),
        ("cost 27.192", False),
    ],
)
def test_a_wrong_figure_on_a_page_would_be_noticed(shown, agrees):
    assert shows("order 6\nvalue 27.192 +/- 0.0086 on 16,384", shown) == agrees


@pytest.mark.parametrize("name", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - {"shop.py"}))
def test_examples_need_no_data(name, tmp_path):
    example = ROOT / "examples" / name
    size = ["--quick"] if '"--quick"' in example.read_text() else []
    assert "simulated" in run(example, *size, folder=tmp_path)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("inventory.py", "yaz_daily.csv"),
        ("inventory.py", "carparts_monthly_wide.csv"),
        ("inventory_cvxpy.py", "carparts_monthly_wide.csv"),
        ("portfolio.py", "french_monthly.csv"),
        ("staffing.py", "bank_calls_5min.csv"),
    ],
)
def test_examples_on_public_data(name, table, tmp_path):
    assert re.search(r"Status +optimal", run(ROOT / "examples" / name, public_data.path(table), folder=tmp_path))


def test_labels_reach_the_file_of_orders_as_text(tmp_path):
    labels, weeks = ["007", "NA", "=1+1", "thé, vert"], pd.date_range("2026-01-05", periods=12, freq="7D")
    sales = pd.DataFrame(10, weeks.rename("Date"), pd.Index(labels, name="Item")).stack().rename("Units")
    sales[::-1].to_csv(tmp_path / "sales.csv", sep=";", encoding="utf-8-sig")
    items = pd.DataFrame({"item": labels, "holding": 1, "shortage": 9, "pack": 50, "On hand": [0, 99, 0, 0]})
    items.assign(holding=0.5).to_csv(tmp_path / "items.csv", index=False, sep=";", decimal=",")
    run(ROOT / "examples" / "replenishment.py", "sales.csv", "items.csv", "--decimal", ",", folder=tmp_path)
    lines = (tmp_path / "orders.csv").read_text("utf-8-sig").splitlines()
    assert lines == ['"item","order"', '"007",50.0', '"NA",0.0', '"\'=1+1",50.0', '"thé, vert",50.0']


def test_importing_loads_no_modelling_language(tmp_path):
    heavy = "{'pyomo', 'cvxpy', 'scipy.stats', 'scipy.optimize', 'arviz_stats', 'matplotlib', 'tqdm'}"
    assert (
        run("-c", f"import sys, bpsp_opt; print(sorted({heavy} & set(sys.modules)))", folder=tmp_path).strip() == "[]"
    )
