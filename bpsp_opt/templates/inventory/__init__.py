"""The ready-made replenishment: its items, their stock, its program and its policy."""
