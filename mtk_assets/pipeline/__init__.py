"""What every tokenizer shares: its spec, its model's interface, the loop, the verifier and the executors."""
