"""`load`: from a saved file to a posterior."""

from os import PathLike

from bpsp_opt.errors import check_type
from bpsp_opt.inference.beliefs import Parametric
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.inference.storage import contents
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.elbo import Optimum
from bpsp_opt.model.model import Model
from bpsp_opt.sampling import generator


def load(path: str | PathLike[str], model: Model) -> Posterior:
    """Read a posterior that `Posterior.save` wrote. Loading uses no pickle, and runs no code from the file.

    Parameters
    ----------
    path : str or path
        The file.
    model : Model
        The same model, built again from the same data. What it predicts or derives may differ.

    Returns
    -------
    Posterior
        The one that was saved. To go on to new data, pass it to `bp.fit` as `start`.

    Raises
    ------
    DataError
        If the file is damaged, or the model has other latents, priors or data.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> model = bp.Model()
    >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 1))), [3, 5, 4, 6])
    >>> with TemporaryDirectory() as folder:
    ...     bp.fit(model).save(f"{folder}/fit.npz")
    ...     loaded = bp.load(f"{folder}/fit.npz", model)
    >>> loaded.family
    'fullrank'
    """
    check_type("The second argument of load", model, Model, "the bp.Model that was fitted")
    saved, optimum = contents.load(path, model), None
    if saved.seed is not None and isinstance(saved.belief, Parametric):
        optimum = Optimum.restored(saved.belief.density, saved.belief.q, generator(saved.seed, elbo.STREAM))
        optimum.bound.curvature = saved.curvature
    posterior = Posterior(saved.model, saved.belief, saved.family, optimum, saved.seed)
    posterior.q, posterior.sampling = saved.q, saved.sampling
    return posterior
