"""Load tests: simulated sites against real brokers, with every prediction timed and checked."""
