"""What a user would run without thinwire, on the same brokers, model and data."""
