"""Compare audio with the exact decode, and ids with other ids, and say what differs."""
