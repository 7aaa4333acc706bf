"""Compare audio with the exact decode, and explain what differs."""
