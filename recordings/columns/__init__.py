"""What a table's cells mean: times, sites, devices and values."""
