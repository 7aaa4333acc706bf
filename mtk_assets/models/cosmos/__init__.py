"""The Cosmos DV8x16x16 video tokenizer."""
