"""The search for modes that q has missed. No diagnostic of q, or of chains started from it, can see them."""
