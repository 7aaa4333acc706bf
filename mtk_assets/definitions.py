"""The one place where assets and resources meet."""

import dagster as dg

from mtk_assets.config import Config
from mtk_assets.cosmos.assets import video_assets
from mtk_assets.dataset.assets import training_assets
from mtk_assets.demo.settings import config_or_demo
from mtk_assets.engine.assets import engine_assets, engine_resources
from mtk_assets.parity.assets import parity_assets
from mtk_assets.whispervq.assets import speech_assets
from mtk_resources import Gpu, Hub, Storage


def build_definitions(config: Config) -> dg.Definitions:
    """A group that is not configured is left out."""
    return dg.Definitions(
        assets=[
            *video_assets(config.video),
            *speech_assets(config.speech),
            *training_assets(config.training, config.video, config.speech),
            *engine_assets(config.engine),
            *parity_assets(
                config.parity,
                {
                    "cosmos_tokens": (config.video, "mtk_assets.cosmos.tokenizer:cosmos_tokenizer"),
                    "whispervq_tokens": (config.speech, "mtk_assets.whispervq.tokenizer:whispervq_tokenizer"),
                },
            ),
        ],
        resources={
            "storage": Storage(**config.storage.model_dump()),
            "gpu": Gpu(**config.gpu.model_dump()),
            "hub": Hub(**config.hub.model_dump()),
            **engine_resources(config.engine),
        },
        # A process for each step would import Dagster and torch again each time.
        executor=dg.in_process_executor,
    )


defs = build_definitions(config_or_demo())
