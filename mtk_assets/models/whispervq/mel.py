"""Whisper's log-mel spectrogram."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mtk_assets.models.whispervq.config import FFT_SIZE, HOP, SAMPLE_RATE

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


def mel_filters(bins: int) -> Tensor:
    """Triangles of equal area up to half the sample rate, (bins, frequencies)."""
    top = _KNEE_MELS + math.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP
    mels = torch.linspace(0, top, bins + 2, dtype=torch.float64)
    edges = _KNEE_HZ * torch.where(mels < _KNEE_MELS, mels / _KNEE_MELS, torch.exp((mels - _KNEE_MELS) * _LOG_STEP))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)
    triangles = torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


def log_mel(samples: Tensor, filters: Tensor, multiple: int) -> Tensor:
    """One window, padded with zeros to a multiple, as (bins, frames).

    Never give it a padded batch: both the reflection at the ends and the floor must be the window's own.
    """
    padded = F.pad(samples, (0, -len(samples) % multiple))
    window = torch.hann_window(FFT_SIZE, device=samples.device)
    power = torch.stft(padded, FFT_SIZE, HOP, window=window, return_complex=True)[:, :-1].abs() ** 2
    level = (filters @ power).clamp(min=1e-10).log10()
    return (torch.maximum(level, level.max() - 8) + 4) / 4
