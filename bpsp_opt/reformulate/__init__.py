"""Equivalent, or deliberately tighter, ways to write a program: units, big M, risk, chance and averages."""
