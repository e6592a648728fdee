"""The exact posterior against NumPyro's NUTS, and an updated fit against a fresh one."""
