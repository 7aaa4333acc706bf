"""Every Dagster asset and check, and what the sensor watches for each."""
