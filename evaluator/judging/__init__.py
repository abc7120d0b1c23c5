"""Train and roll out a submission on each game, and store and summarise the results."""
