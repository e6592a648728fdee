"""The peers' inference, and mpi-sppy's extensive form."""

import inspect
import os
from functools import partial

import numpy as np

SVI_STEPS = 3000


def svi(job, t, draws):
    import jax
    from numpyro import infer, optim
    from numpyro.infer.autoguide import AutoNormal

    model = partial(job.numpyro_model, t)
    guide = AutoNormal(model, init_loc_fn=infer.init_to_median)
    schedule = optim.Adam(lambda step: 0.05 * 0.02 ** (step / SVI_STEPS))
    fitted = infer.SVI(model, guide, schedule, infer.Trace_ELBO()).run(jax.random.key(0), SVI_STEPS, progress_bar=False)
    sample = jax.jit(lambda key: guide.sample_posterior(key, fitted.params, sample_shape=(draws,)))
    return {name: np.asarray(values, dtype=float) for name, values in sample(jax.random.key(1)).items()}


def _resampled(latents, draws):
    count = len(next(iter(latents.values())))
    index = np.resize(np.random.default_rng(0).permutation(count), draws)
    return {name: np.asarray(values, dtype=float)[index] for name, values in latents.items()}


def nuts(job, t, draws, judging=False):
    """Two chains side by side: 500 draws each; for the judge, in double precision and 2,000 where affordable."""
    import numpyro

    os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="  # in JAX 0.12 it leaks with parallel chains
    numpyro.set_host_device_count(2)
    numpyro.enable_x64(judging)
    import jax
    from numpyro import infer

    options = {"judging": judging} if "judging" in inspect.signature(job.numpyro_model).parameters else {}
    kernel = infer.NUTS(partial(job.numpyro_model, t, **options), init_strategy=infer.init_to_median, max_tree_depth=8)
    kept = 2000 if judging and np.size(t.get("sales")) < 10**5 else 500
    chains = infer.MCMC(kernel, num_warmup=500, num_samples=kept, num_chains=2, progress_bar=False)
    chains.run(jax.random.key(int(judging)))
    return _resampled(chains.get_samples(), draws)


def nutpie(job, t, draws):
    import nutpie

    trace = nutpie.sample(nutpie.compile_pymc_model(job.pymc_model(t)), draws=500, chains=2, seed=0, progress_bar=False)
    latents = {name: array.values.reshape(-1, *array.shape[2:]) for name, array in trace.posterior.data_vars.items()}
    return _resampled(latents, draws)


def mpi_sppy(job, t, values):
    from mpisppy.opt.ef import ExtensiveForm
    from mpisppy.utils.sputils import attach_root_node

    def create(name):
        parts = job.pyomo(t)
        model = parts["program"]
        for entry, value in zip(parts["uncertain"][job.NAME].values(), np.ravel(values[int(name[1:])]).tolist()):
            entry.set_value(value)
        attach_root_node(model, 0.0, parts["decide"])
        model._mpisppy_probability = 1 / len(values)
        return model

    form = ExtensiveForm({"solver": "highs"}, [f"s{i}" for i in range(len(values))], create)
    form.solve_extensive_form()
    return np.array(list(form.get_root_solution().values()))
