"""Ready-made models, written with the public `Model` API."""
