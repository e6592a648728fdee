"""`solve` for a problem with `time`."""
