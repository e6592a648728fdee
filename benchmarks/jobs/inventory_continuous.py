"""The inventory job with a continuous covariate, so that rows cannot be pooled."""

from functools import partial

from benchmarks.jobs import inventory
from benchmarks.jobs.inventory import *  # noqa: F403

table = partial(inventory.table, continuous=True)
