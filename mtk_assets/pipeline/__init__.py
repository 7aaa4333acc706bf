"""What every tokenizer shares: the loop that encodes sources, its check, and the workers that run it."""
