"""What `help()` shows: every public call says what it takes and gives, with an example that runs."""

import doctest
import inspect
import re
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from matplotlib import pyplot

import bpsp_opt as bp
from bpsp_opt.methods.over_time.result import PolicyResult
from tests.printed import shows

# The library's own parts call these on each other. Any other method without an underscore is public.
INTERNAL = {
    "Evaluation.report",
    "Model.copy",
    "Model.implied_labels",
    "Model.observing",
    "Posterior.holding",
    "Posterior.predictive",
    "Posterior.report",
    "Problem.read",
    "Problem.read_for",
    "Problem.variations",
    "Result.report",
}
# Only these have methods for users to call. Those of a distribution, a risk measure or a part are the library's hooks.
WITH_METHODS = ("Evaluation", "Model", "Posterior", "Problem", "Result", "Scenarios")
# These examples need a package that the test extra leaves out.
NEEDS = {"Posterior.to_arviz": "arviz", "from_scenario_creator": "mpisppy"}


def exported():
    found = {name: getattr(bp, name) for name in bp.__all__}
    for module in [name for name, item in found.items() if inspect.ismodule(item)]:
        inside = found.pop(module)
        found |= {f"{module}.{name}": getattr(inside, name) for name in inside.__all__ if name not in bp.__all__}
    return found


def methods():
    found = {"PolicyResult.simulate": PolicyResult.simulate}
    for owner in WITH_METHODS:
        for name, method in inspect.getmembers(getattr(bp, owner), inspect.isroutine):
            if not name.startswith("_") and not inspect.ismethoddescriptor(method):
                found[f"{owner}.{name}"] = method
    return {name: method for name, method in found.items() if name not in INTERNAL}


PUBLIC = exported() | methods()


def section(docstring, title):
    found = re.search(rf"^{title}\n-+\n(.*?)(?=^\w+\n-+$|\Z)", docstring, re.S | re.M)
    return found[1] if found else ""


def arguments(item):
    """Errors take only a message, and the other classes named here are returned or subclassed, never called."""
    made_for_you = (bp.Distribution, bp.Evaluation, bp.Node, bp.Posterior, bp.Result, bp.demand.Sales)
    if item in made_for_you or (inspect.isclass(item) and issubclass(item, bp.Error)):
        return set()
    return set(inspect.signature(item).parameters) - {"self"}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_the_parameters_the_result_and_an_example(name):
    item = PUBLIC[name]
    docstring = inspect.cleandoc(item.__doc__ or "")
    headings = re.findall(r"^\S[^:\n]*", section(docstring, "Parameters"), re.M)
    if wanted := arguments(item):
        assert set(re.findall(r"\w+", " ".join(headings))) == wanted
    if inspect.isroutine(item) and inspect.signature(item).return_annotation is not None:
        assert section(docstring, "Returns")
    assert ">>>" in section(docstring, "Examples")


class SameFigures(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return super().check_output(want, got, optionflags) or shows(got, want, whole=True)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    scope = {"bp": bp, "cp": cp, "np": np, "pd": pd, "pyo": pyo}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, None)
    failed, attempted = doctest.DocTestRunner(SameFigures(), verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    pyplot.close("all")
    assert attempted and not failed


def test_the_reference_lists_every_public_call():
    reference = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("reference/*.md"))
    listed = set(re.findall(r"^::: bpsp_opt\.(\S+)", reference, re.M))
    assert set(exported()) <= listed
    members = set(re.findall(r"\w+", " ".join(re.findall(r"members: \[(.*?)\]", reference, re.S))))
    assert {name.partition(".")[2] for name in methods()} <= members
