"""Mimi, the speech codec of Kyutai's Moshi: up to 32 codes for each 80 ms of audio."""
