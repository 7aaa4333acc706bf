"""Train transformers' Sesame CSM on stored Mimi ids, where its own batch has waveforms to encode at every step."""

import functools
import inspect
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mtk_assets.dataset.format import STAND_IN_NOTICE, Info
from mtk_assets.dataset.loading.exported import open_export, shards_of, shorter_than
from mtk_assets.dataset.loading.trainer import Sample, pad_batch
from mtk_assets.dataset.vocabulary import IGNORE, unwrapped
from mtk_assets.errors import InputError, brief

log = logging.getLogger(__name__)

# CSM's codec is the published kyutai/mimi. These are a revision of it, and the digest that a table has for its files.
MIMI_REVISION = "89091b3e466eb6a9d11e537bf26b144f194978f7"
MIMI_DIGEST = "8f601396343ddc20b4cc39fc351524a37b5102dab57b89861069af93c35b3c0d"
SPEAKER_COLUMNS = ("speaker", "speaker_id")
BACKBONE_ONLY = -101  # the label of a frame that does not train the depth decoder


class CsmDataset(torch.utils.data.Dataset):
    """One split of a Parquet export of Mimi ids, for transformers' Trainer and a CSM after `accept_audio_codes`.

    `tokenizer` is CSM's tokenizer or processor, and `config` is the model's. A sample is one turn: `input_ids` and
    `labels` of shape (length,), as CSM's processor makes them, and `audio_codes` of shape (frames, codebooks).
    `speaker` names the speakers' column, if it is not `speaker` or `speaker_id`. Set `custom_codec` if you have given
    the model other weights than kyutai/mimi's. The split's ids are held in memory, which takes 3 MB for an hour.
    Example: `data = CsmDataset("data", processor, model.config)`.
    """

    def __init__(
        self,
        path: str | Path,
        tokenizer: Any,
        config: Any,
        split: str = "train",
        *,
        speaker: str | None = None,
        custom_codec: bool = False,
    ) -> None:
        if getattr(config, "model_type", None) != "csm":
            raise InputError("config", f"is a {type(config).__name__}, not a CsmConfig. Give the model's config.")
        folder, info = open_export(path, "parquet", self)
        if "mimi" not in info.spelling.streams:
            way_out = f"Export a table from `mtk mimi tokenize --codebooks {config.num_codebooks}`."
            raise InputError(path, f"has no Mimi ids, which are what CSM reads. {way_out}")
        shards = [folder / name for name in shards_of(path, info, split)]
        self.config, tokenizer = config, unwrapped(tokenizer)
        if None in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            raise InputError("tokenizer", "lacks a start or an end token, so it is not CSM's.")
        self._pad = tokenizer.eos_token_id  # the config's own padding is also its audio token

        column = _speaker_column(path, pq.read_schema(shards[0]).names, speaker)
        self._speakers = _number_speakers([folder / name for name in info.shards], column) if column else {}
        wanted = list(dict.fromkeys(["source", "text", "start", "end", *filter(None, [column])]))
        rows = pa.concat_tables(_read(shard, wanted) for shard in shards).to_pandas(integer_object_nulls=True)
        self._codes = [codes for shard in shards for codes in _read_codes(shard, info, config.num_codebooks)]

        numbers = [self._speakers.get(name, 0) for name in rows[column]] if column else [0] * len(rows)
        texts = [f"[{number}]{text}" for number, text in zip(numbers, rows.text, strict=True)]
        encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        self._texts = [np.array([tokenizer.bos_token_id, *ids, tokenizer.eos_token_id]) for ids in encoded]

        if faults := [*_codec_faults(info, config, custom_codec), *self._sample_faults(rows, split, column)]:
            raise InputError(path, "cannot train this CSM as it is.\n" + "\n".join(faults))
        if info.stand_in:
            log.warning(STAND_IN_NOTICE)

    def _sample_faults(self, rows: pd.DataFrame, split: str, speaker: str | None) -> Iterator[str]:
        """A line for each kind of sample that CSM would crash on or learn wrongly, and one filter for them all."""
        config, conditions = self.config, []

        def described(bad: Any, fault: str) -> str:
            sources = rows.source[bad]
            return f"It has {len(sources):,} of {len(rows):,} {split} samples {fault}, such as {sources.iloc[0]!r}."

        frames = np.array([len(codes) for codes in self._codes])
        if not frames.all():
            yield f"{described(frames == 0, 'with no Mimi ids')} Export the Mimi table alone."
        reserved = [config.audio_token_id, config.audio_eos_token_id]
        if any(foreign := [ids.max() >= config.text_vocab_size or np.isin(ids, reserved).any() for ids in self._texts]):
            fault = described(foreign, "whose text has ids that the model does not take as text")
            yield f"{fault} Give the model's own tokenizer."
        if any(untranscribed := rows.text.str.strip() == ""):
            yield described(untranscribed, "with no text")
            conditions.append("trim(text) <> ''")
        if speaker and any(unnamed := rows[speaker].isna()):
            yield described(unnamed, f"with no {speaker}")
            conditions.append(f"{speaker} IS NOT NULL")
        lengths, most = frames + [len(text) + 1 for text in self._texts], config.max_position_embeddings
        if any(too_long := lengths > most):
            yield described(too_long, f"of up to {lengths.max():,} positions, over the model's {most:,}")
            conditions.append(shorter_than((rows.end - rows.start)[too_long].min()))
        if conditions:
            yield f'To leave those out, export with --where "{" AND ".join(conditions)}".'

    @property
    def speakers(self) -> dict[Any, int]:
        """The number that a prompt gives for each value of the speakers' column. With no column, all samples have 0.

        Whole numbers stay as they are. Names are numbered in sorted order, over all splits.
        """
        return dict(self._speakers)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        text, codes = self._texts[index].tolist(), self._codes[index]
        audio = [self.config.audio_token_id] * len(codes) + [self.config.audio_eos_token_id]
        return {
            "input_ids": torch.tensor(text + audio),
            "labels": torch.tensor([IGNORE] * len(text) + audio),
            "audio_codes": torch.from_numpy(codes.astype(np.int64)),
        }

    def collate(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """`input_ids`, `attention_mask`, `labels`, and `audio_codes` of shape (samples, most frames, codebooks)."""
        if "audio_codes" not in samples[0]:  # the Trainer drops what the model's `forward` does not name
            raise InputError("the model", "does not take audio_codes. Call accept_audio_codes(model) before training.")
        codes = pad_sequence([sample["audio_codes"] for sample in samples], batch_first=True)
        return pad_batch(samples, self._pad) | {"audio_codes": codes}


def _codec_faults(info: Info, config: Any, custom_codec: bool) -> Iterator[str]:
    again = f"Tokenize with `mtk mimi tokenize --codebooks {config.num_codebooks}"
    if (codebooks := _codebooks(info)) < config.num_codebooks:
        yield f"It has {codebooks} codebooks, and CSM needs {config.num_codebooks}. {again}`, and export them all."
    recipe = info.recipes["mimi"]
    if recipe.checkpoint != MIMI_DIGEST and not (recipe.stand_in or custom_codec):
        way_out = f"{again} --checkpoint kyutai/mimi --revision {MIMI_REVISION}`, or pass custom_codec=True"
        yield f"It has ids from another checkpoint than CSM's codec. {way_out} if you replaced that."
    if (size := info.spelling.sizes["mimi"] // codebooks) > config.vocab_size:
        yield f"It has codebooks of {size:,} ids, but the model's have only {config.vocab_size:,}."


def _codebooks(info: Info) -> int:
    return info.spelling.codebooks.get("mimi", 1)


def _read(shard: Path, columns: list[str]) -> pa.Table:
    try:
        return pq.read_table(shard, columns=columns, page_checksum_verification=True)
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(shard, f"cannot be read: {brief(error)}. Export again.") from None


def _read_codes(shard: Path, info: Info, codebooks: int) -> list[np.ndarray]:
    """For each sample, its first `codebooks` codebooks as (frames, codebooks)."""
    samples = _read(shard, ["mimi_ids"])["mimi_ids"].to_numpy()
    return [ids.reshape(-1, _codebooks(info))[:, :codebooks].astype(np.uint16) for ids in samples]


def _speaker_column(path: str | Path, columns: list[str], given: str | None) -> str | None:
    if given and given not in columns:
        raise InputError(path, f"has no column {given!r} for the speakers. It has {', '.join(columns)}.")
    return given or next((name for known in SPEAKER_COLUMNS for name in columns if name.lower() == known), None)


def _number_speakers(shards: list[Path], column: str) -> dict[Any, int]:
    names = sorted({name for shard in shards for name in _read(shard, [column])[column].drop_null().to_pylist()})
    if all(str(name).isdecimal() for name in names):
        numbers = {name: int(name) for name in names}
        if len(set(numbers.values())) == len(names):  # "01" and "1" are two speakers
            return numbers
    return {name: number for number, name in enumerate(names)}


class CsmForConditionalGeneration(transformers.CsmForConditionalGeneration):
    """It keeps transformers' name, which `save_pretrained` writes into the config, so that checkpoints need no mtk."""

    @functools.wraps(transformers.CsmForConditionalGeneration.forward)
    def forward(self, input_ids: Any = None, *args: Any, audio_codes: Tensor | None = None, **kwargs: Any) -> Any:
        if audio_codes is None:
            return super().forward(input_ids, *args, **kwargs)
        config: Any = self.config
        labels = kwargs.get("labels")
        is_frame = input_ids == config.audio_token_id  # (batch, length)
        is_audio = is_frame | (input_ids == config.audio_eos_token_id)
        is_real = torch.arange(audio_codes.shape[1], device=input_ids.device) < is_frame.sum(dim=1, keepdim=True)
        codes = audio_codes.new_full((*input_ids.shape, config.num_codebooks), config.codebook_eos_token_id)
        codes[is_frame] = audio_codes[is_real]

        embeds = self.embed_text_tokens(input_ids).clone()  # with frozen embeddings, it may be a leaf that needs grad
        embeds[is_audio] = self.backbone_model.embed_tokens(codes[is_audio][None])[0]
        if labels is not None:
            kwargs["labels"] = codes.masked_fill(~(is_audio & (labels != IGNORE))[..., None], IGNORE)
            kwargs["labels"][labels == BACKBONE_ONLY, 1:] = IGNORE
        return super().forward(None, *args, **kwargs | {"inputs_embeds": embeds})


def _name_audio_codes(forward: Any) -> None:
    """The Trainer and `generate` pass on only what they find in the signature."""
    signature = inspect.signature(forward)
    *named, other_keywords = signature.parameters.values()
    audio_codes = inspect.Parameter("audio_codes", inspect.Parameter.KEYWORD_ONLY, default=None)
    forward.__signature__ = signature.replace(parameters=[*named, audio_codes, other_keywords])


_name_audio_codes(CsmForConditionalGeneration.forward)


def accept_audio_codes(model: torch.nn.Module) -> torch.nn.Module:
    """Let a CsmForConditionalGeneration take `audio_codes` in place of waveforms, and return it.

    Its weights, its checkpoints and all its other calls stay as they were. It may already be wrapped, as by PEFT.
    Example: `Trainer(accept_audio_codes(model), args, data.collate, data).train()`.
    """
    kinds = (transformers.CsmForConditionalGeneration, CsmForConditionalGeneration)
    if not (found := [module for module in model.modules() if type(module) in kinds]):
        raise InputError("the model", f"is a {type(model).__name__}, not transformers' CsmForConditionalGeneration.")
    # Not a hook, which PEFT's direct call of `forward` would miss, nor a bound method, which DataParallel would share.
    found[0].__class__ = CsmForConditionalGeneration
    return model
