"""Real PyMC, NumPyro, mpi-sppy and Dask. Each test skips without its library: pip install ".[interop]"."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bpsp_opt as bp
from tests import cases
from tests.analysis.test_gaps import small_study
from tests.analysis.test_scenario_analysis import small_backtest

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = ["tea", "milk", "bread"]


def assert_the_known_plan(draws, predictions):
    problem = cases.products("pyomo", [0.5, 2, 1], [4, 7, 6], [2, 5, 3], 120, True, labels=LABELS[::-1])
    model = bp.Model()
    model.predict("demand", bp.Poisson(model.latent("rate", bp.Gamma(2, 0.1), labels=LABELS)))
    for source in (bp.Posterior.from_draws(model, draws), bp.Scenarios.from_xarray(predictions)):
        result = bp.solve(problem, source)
        assert result.value == pytest.approx(27.178, rel=0.04)
        assert (result.decision["order"][LABELS] - [6, 10, 26]).abs().max() <= 1


def test_pymc():
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"product": LABELS}):
        rate = pm.Gamma("rate", 2, 0.1, dims="product")
        pm.Poisson("sales", rate, observed=cases.C_SALES)
        draws = pm.sample(2000, tune=300, chains=2, cores=1, random_seed=0, progressbar=False)
        pm.Poisson("demand", rate, dims="product")
        predicted = pm.sample_posterior_predictive(draws, var_names=["demand"], random_seed=0, progressbar=False)
    assert_the_known_plan(draws, predicted["posterior_predictive"])


def test_numpyro():
    numpyro, jax, arviz = map(pytest.importorskip, ("numpyro", "jax", "arviz"))

    def model():
        rate = numpyro.sample("rate", numpyro.distributions.Gamma(2, 0.1).expand([3]))
        numpyro.sample("sales", numpyro.distributions.Poisson(rate), obs=cases.C_SALES)

    chains = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=300, num_samples=4000, progress_bar=False)
    chains.run(jax.random.key(0))
    demand = jax.random.poisson(jax.random.key(1), chains.get_samples()["rate"])
    dims = {"coords": {"product": LABELS}, "dims": {"rate": ["product"], "demand": ["product"]}}
    converted = arviz.from_numpyro(chains, posterior_predictive={"demand": demand}, **dims)
    for draws in (converted, chains.get_samples()):
        assert_the_known_plan(draws, converted["posterior_predictive"])


SETUP = """
import numpy as np
import bpsp_opt as bp
from tests import cases
problem = cases.products("pyomo", [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 90)
scenarios = bp.Scenarios({"demand": np.random.default_rng(0).gamma(5, 2, (6, 3))}, [1, 2, 3, 1, 2, 3])
creator, ours = bp.scenario_creator(problem, scenarios), bp.solve(problem, scenarios)
"""


def run_script(code, *launcher):
    finished = subprocess.run(
        [*launcher, sys.executable, "-c", SETUP + code],
        cwd=cases.__file__.rpartition("tests")[0],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr[-2000:]
    return [float(line.split()[1]) for line in finished.stdout.splitlines() if line.startswith("RATIO")]


def test_mpi_sppys_extensive_form_matches_ours():
    pytest.importorskip("mpisppy")
    code = """
from mpisppy.opt.ef import ExtensiveForm
form = ExtensiveForm({"solver": "highs"}, creator.names, creator)
form.solve_extensive_form()
print("RATIO", form.get_objective_value() / ours.value)
"""
    assert run_script(code) == [pytest.approx(1)]


@pytest.mark.skipif(not shutil.which("mpiexec") or not shutil.which("ipopt"), reason="needs MPI and Ipopt")
def test_progressive_hedging_on_two_ranks():
    pytest.importorskip("mpi4py")
    code = """
from mpisppy.opt.ph import PH
options = {"solver_name": "ipopt", "PHIterLimit": 40, "defaultPHrho": 0.3, "convthresh": 0, "verbose": False,
           "display_progress": False, "display_timing": False, "iter0_solver_options": {}, "iterk_solver_options": {}}
hedging = PH(options, creator.names, creator)
hedging.ph_main()
assert len(hedging.local_scenarios) == 3
order = [v.value for v in next(iter(hedging.local_scenarios.values())).order.values()]
order = np.array(order) * min(1, 90 / np.dot(order, [3, 5, 2]))
print(f"RATIO {bp.evaluate(problem, {'order': order}, scenarios).value / ours.value}\\n", end="")
"""
    np.testing.assert_allclose(run_script(code, "mpiexec", "-n", "2"), [1, 1], rtol=0.005)


def test_a_dask_cluster_on_loopback():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        result, alone = small_backtest(executor=client.get_executor()), small_backtest()
        pd.testing.assert_frame_equal(result.values, alone.values)
        assert result.failures == alone.failures
        few = {"sizes": [5], "replications": 2}
        pd.testing.assert_frame_equal(small_study(executor=client, **few).runs, small_study(**few).runs)
