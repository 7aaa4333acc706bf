"""The WhisperVQ speech tokenizer of GLM-TTS and GLM-4-Voice."""
