"""Reading recorded data, writing tables, and the sensor simulator."""
