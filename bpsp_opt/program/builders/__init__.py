"""Programs that hold their data as plain numbers, read by comparing several builds of them."""
