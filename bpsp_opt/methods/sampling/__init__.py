"""From a posterior to samples: their sizes, service levels, and the checks on fresh scenarios."""
