"""The inventory job with 2,000 products x 364 days."""

from benchmarks.jobs import inventory
from benchmarks.jobs.inventory import *  # noqa: F403


def table(scale, variant):
    return inventory.table(10 * scale, variant, days=364)
