"""The Qwen3-TTS 12 Hz tokenizer: Mimi's encoder, and an exact decoder of its own."""
