"""A narrow Cosmos network in the published file format, and the script that fitted it."""
