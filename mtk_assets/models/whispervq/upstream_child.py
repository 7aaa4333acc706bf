"""Run a GLM-TTS checkout on some windows. This is a script for the checkout's own Python, so it imports no mtk.

Arguments: the checkout, the checkpoint's folder, a device, an .npz of 16 kHz windows, and the JSON file to write.
"""

import json
import sys
from pathlib import Path


def main(checkout: str, folder: str, device: str, windows: str, answer: str) -> None:
    sys.path.insert(0, checkout)
    import numpy as np
    import torch
    from safetensors.torch import load_file
    from transformers import WhisperFeatureExtractor
    from utils.whisper_models import configuration_whisper, modeling_whisper

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    device = device if torch.cuda.is_available() else "cpu"
    config = configuration_whisper.WhisperVQConfig.from_pretrained(folder, quantize_encoder_only=True)
    encoder = modeling_whisper.WhisperVQEncoder(config)
    stored = {}
    for path in Path(folder).glob("model*.safetensors"):
        stored.update({name.removeprefix("model.encoder."): value for name, value in load_file(path).items()})
    missing = encoder.load_state_dict(stored, strict=False).missing_keys
    if needed := [name for name in missing if not name.startswith(("embed_positions2.", "ema_"))]:
        raise ValueError(f"the checkpoint has no {needed[0]}")
    encoder.float().eval().to(device)
    extractor = WhisperFeatureExtractor.from_pretrained(folder)

    def encode(samples: np.ndarray) -> list[int]:
        multiple = 320 * (config.pooling_kernel_size or 1)
        inputs = extractor(
            samples,
            padding="longest",
            pad_to_multiple_of=multiple,
            return_attention_mask=True,
            sampling_rate=16000,
            return_tensors="pt",
        ).to(device)
        with torch.no_grad():
            return encoder(**inputs).quantized_token_ids[0].tolist()

    encode(np.zeros(1600, np.float32))  # under the wrong transformers the model loads, and fails only when it runs
    with np.load(windows) as arrays:
        Path(answer).write_text(json.dumps([encode(arrays[f"arr_{i}"]) for i in range(len(arrays))]))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
