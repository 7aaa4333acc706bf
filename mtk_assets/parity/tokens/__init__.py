"""Compare ids with other ids, and with the reference path."""
