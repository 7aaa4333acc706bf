"""mtk turns video and speech into model tokens, and proves that they are the tokens the reference gives."""
