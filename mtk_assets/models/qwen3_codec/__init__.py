"""The exact decoder of the Qwen3-TTS 12 Hz codec."""
