"""What every algorithm shares: protocols, the rollout, results and the driver."""
