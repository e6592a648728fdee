"""Attitudes to risk. Each measure is one file, and nothing else names it."""
