"""Each model in a folder of its own, and the registry that lists the tokenizers."""
