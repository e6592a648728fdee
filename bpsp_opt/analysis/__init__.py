"""Ways to judge a decision."""
