"""Hamiltonian Monte Carlo, for the posterior itself."""
