"""Sample media and stand-in checkpoints."""
