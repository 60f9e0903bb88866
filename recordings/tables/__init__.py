"""Files and data frames as chunks of cells."""
