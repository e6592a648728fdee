import gc
import os

# Test workers already fill the cores; more BLAS threads would only fight over them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "agg")


def pytest_addoption(parser):
    parser.addoption("--seed-offset", type=int, default=0, help="add this to every seed that the library is given")
    parser.addoption("--slow", action="store_true", help="also run the larger sizes and further seeds")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if config.getoption("seed_offset"):  # another process would not see the offset
        items[:] = [item for item in items if not any(word in item.name for word in ("executor", "process", "dask"))]


def pytest_configure(config):
    """A stochastic test must hold on any seed, which another offset checks."""
    if offset := config.getoption("seed_offset"):
        import numpy as np

        sequence = np.random.SeedSequence
        np.random.SeedSequence = lambda seed=None, **options: sequence((seed or 0) + 1000 * offset, **options)


def pytest_collection_finish():
    """Spare the garbage collector from searching every imported library, over and over."""
    gc.freeze()
    gc.set_threshold(50_000)
