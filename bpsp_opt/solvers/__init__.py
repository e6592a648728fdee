"""Routes that evaluate a decision on scenarios and minimise sample averages."""
