"""List a corpus's sources, open them, and find their texts."""
