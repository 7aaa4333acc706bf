"""Transcribe clips with a Whisper model from transformers, and notice the transcripts that it made up."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from transformers import DynamicCache, EncoderDecoderCache, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from mtk_assets.core.devices import DTYPES, exact_inference, resolve_device
from mtk_assets.core.settings import GpuSettings
from mtk_assets.errors import InputError, MtkError, brief
from mtk_assets.segmenting.cutting import RATE
from mtk_assets.segmenting.settings import WAY_OUT, WhisperFiles

BATCH_SIZES = {"cpu": 4, "cuda": 16}

SURE_OF_LANGUAGE = 0.7  # with less, a clip takes the language of the clip before it
NO_SPEECH = 0.6  # Whisper's own threshold. A transcript of which the model is surer still is kept.
UNSURE = math.exp(-1)  # the confidence under which Whisper's own code takes a transcript to have failed
# Subtitles put a note before lyrics. whisper-base gives one about 0.1 in a song, and under 0.001 in speech over music.
NOTES, SINGING = ("♪", " ♪", " ♪♪", " ♫"), 0.02
PHRASE = 10  # characters


class Transcript(NamedTuple):
    text: str
    language: str
    confidence: float  # the geometric mean of its tokens' probabilities
    no_speech: float  # the model's probability that nothing is said
    finished: bool  # before the model's limit on tokens
    singing: float = 0  # the model's probability that the text starts with one of NOTES

    @property
    def left_out(self) -> str:
        """Why it cannot be trusted, or nothing."""
        if repeats_itself(self.text) or not self.finished:
            return "repeats"
        if not re.search(r"\w", self.text) or self.no_speech > max(NO_SPEECH, self.confidence):
            return "no_speech"
        if self.singing > SINGING:
            return "singing"
        return "unsure" if self.confidence < UNSURE else ""


def repeats_itself(text: str) -> bool:
    """Whether over half of it was said before. Whisper's own test compresses bytes, which depends on the script."""
    phrases = [text[start : start + PHRASE].casefold() for start in range(len(text) - PHRASE + 1)]
    return 2 * len(set(phrases)) < len(phrases)


class Whisper:
    def __init__(self, files: WhisperFiles, language: str | None, gpu: GpuSettings) -> None:
        self.device = resolve_device(gpu.device)
        self.batch_size = gpu.batch_size or BATCH_SIZES[self.device.type]
        folder, self.name = files.folder, files.name
        try:
            self.processor = WhisperProcessor.from_pretrained(folder)
            found: Any = WhisperForConditionalGeneration.from_pretrained(
                folder, dtype=DTYPES[gpu.precision], use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(self.name, f"cannot be loaded: {brief(error)}. {WAY_OUT}") from None
        self.model, loaded = found
        if missing := loaded["missing_keys"]:  # transformers would fill them with random numbers
            raise InputError(self.name, f"lacks {len(missing)} of its tensors, such as {min(missing)}. {WAY_OUT}")
        with self._explained():
            self.model.to(self.device)
        self.config, self.token = self.model.generation_config, self.processor.tokenizer.convert_tokens_to_ids
        self.notes = list({self.processor.tokenizer.encode(note, add_special_tokens=False)[0] for note in NOTES})
        # An English-only model has no language tokens.
        tokens = getattr(self.config, "lang_to_id", None) or {}
        self.languages = {token.strip("<|>"): number for token, number in tokens.items()}
        self.language = language and TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        if self.language and self.language not in (known := self.languages or ["en"]):
            raise InputError(self.name, f"has no language {language!r}. It has {', '.join(sorted(known))}.")

    def transcribe(self, clips: list[np.ndarray], language_before: str | None = None) -> list[Transcript]:
        """Greedy transcripts of consecutive clips, each of up to 30 s at 16 kHz.

        `generate` would run the encoder again to detect the language, keep every step's scores for the confidence,
        and carry a finished clip until the longest in its batch ends.
        """
        features = self.processor.feature_extractor(clips, sampling_rate=RATE, return_tensors="pt").input_features
        with self._explained(), exact_inference():
            heard = self.model.model.encoder(features.to(self.device, self.model.dtype)).last_hidden_state
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            logits = self._step([[self.config.decoder_start_token_id]] * len(clips), heard, cache)
            no_timestamps = self.token("<|notimestamps|>")
            no_speech = logits.softmax(-1)[:, no_timestamps - 1].tolist()  # this token's name differs between models
            if self.languages:
                languages = self._choose_languages(logits, language_before)
                prompts = [[self.languages[each], self.token("<|transcribe|>"), no_timestamps] for each in languages]
            else:
                languages, prompts = ["en"] * len(clips), [[no_timestamps]] * len(clips)
            logits = self._step(prompts, heard, cache)
            singing = logits.softmax(-1)[:, self.notes].sum(-1).tolist()
            tokens, totals = self._decode(logits, heard, cache, len(prompts[0]))
        texts = self.processor.tokenizer.batch_decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        confidences = [math.exp(total / len(ids)) for total, ids in zip(totals, tokens, strict=True)]
        finished = [ids[-1] == self.config.eos_token_id for ids in tokens]
        return list(map(Transcript, map(str.strip, texts), languages, confidences, no_speech, finished, singing))

    def _choose_languages(self, logits: torch.Tensor, language: str | None) -> list[str]:
        if self.language:
            return [self.language] * len(logits)
        names, chosen = list(self.languages), []
        for probabilities in logits[:, list(self.languages.values())].softmax(-1):
            if not language or probabilities.max() > SURE_OF_LANGUAGE:
                language = names[int(probabilities.argmax())]
            chosen.append(language)
        return chosen

    def _decode(
        self, logits: torch.Tensor, heard: torch.Tensor, cache: Any, prompt_length: int
    ) -> tuple[list[list[int]], list[float]]:
        """Each clip's tokens and the sum of their log probabilities, from the scores of its first token."""
        end, active = self.config.eos_token_id, list(range(len(logits)))
        tokens: list[list[int]] = [[] for _ in active]
        totals = [0.0] * len(active)
        logits[:, self.config.begin_suppress_tokens or []] = -math.inf
        for _ in range(self.model.config.max_target_positions - prompt_length - 1):
            logits[:, end + 1 :] = -math.inf  # special tokens and timestamps
            logits[:, self.config.suppress_tokens or []] = -math.inf
            scores, chosen = logits.log_softmax(-1).max(-1)
            for clip, token, score in zip(active, chosen.tolist(), scores.tolist(), strict=True):
                tokens[clip].append(token)
                totals[clip] += score
            if not (going := [row for row, clip in enumerate(active) if tokens[clip][-1] != end]):
                break
            if len(going) < len(active):
                cache.batch_select_indices(torch.tensor(going, device=self.device))
                heard, active = heard[going], [active[row] for row in going]
            logits = self._step([tokens[clip][-1:] for clip in active], heard, cache)
        return tokens, totals

    def _step(self, inputs: list[list[int]], heard: torch.Tensor, cache: Any) -> torch.Tensor:
        """The scores of each clip's next token."""
        ids = torch.tensor(inputs, device=self.device)
        # By position, since the name of the cache's argument differs between releases of transformers.
        output = self.model(None, None, ids, None, (heard,), cache, use_cache=True)
        if (logits := output.logits[:, -1].float()).isnan().any():
            raise MtkError(f"{self.name}: gives scores that are not finite. Use --precision fp32, or other weights.")
        return logits

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            advice = "If memory ran out, lower --batch-size, or choose a smaller model with --asr."
            raise MtkError(f"{self.name}: failed on {self.device}: {brief(error)}. {advice}") from None
