"""The baselines: HOMER, BRIEE and LSVI-UCB."""
