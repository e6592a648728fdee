"""The manual's code and the examples, run as a user would run them."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bpsp_opt as bp
from tests import public_data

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

    def words(output):
        return " ".join(re.sub(r"-?[\d.,]+(e-?\d+)?", "#", output).split())

    for shown in re.findall(r"```text\n(.*?)```", text, re.S):
        assert words(shown) in words(printed)


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert not [
        name
        for name in (*bp.__all__, *bp.queues.__all__, *bp.plots.__all__)
        if not re.search(rf"[`.]{name}\b", reference)
    ]


@pytest.mark.parametrize("name", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - {"shop.py"}))
def test_examples_need_no_arguments(name, tmp_path):
    assert "simulated" in run(ROOT / "examples" / name, folder=tmp_path) or name == "theory.py"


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


def test_importing_loads_no_modelling_language(tmp_path):
    heavy = "{'pyomo', 'cvxpy', 'scipy.stats', 'scipy.optimize', 'arviz_stats', 'matplotlib', 'tqdm'}"
    assert (
        run("-c", f"import sys, bpsp_opt; print(sorted({heavy} & set(sys.modules)))", folder=tmp_path).strip() == "[]"
    )
