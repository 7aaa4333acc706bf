"""The names and shapes of the tensors in the published file."""

from mtk_assets.models.mimi.config import CODEBOOK_SIZE, STRIDES, MimiConfig

Shapes = dict[str, tuple[int, ...]]


def branches(codebooks: int) -> dict[str, int]:
    """The quantizer's branches, and how many of the first `codebooks` each holds."""
    counts = {"semantic": 1, "acoustic": codebooks - 1}
    return {f"quantizer.{name}_residual_vector_quantizer": count for name, count in counts.items() if count}


def encoder_shapes(config: MimiConfig, codebooks: int) -> Shapes:
    """The tensors that decide the ids of the first `codebooks`."""
    channels, d = config.num_filters, config.hidden_size
    shapes = _conv("encoder.layers.0", channels, 1, 7)
    for stage, stride in enumerate(STRIDES):
        shapes |= _residual_block(f"encoder.layers.{3 * stage + 1}", channels)
        shapes |= _conv(f"encoder.layers.{3 * stage + 3}", 2 * channels, channels, 2 * stride)
        channels *= 2
    shapes |= _conv("encoder.layers.14", d, channels, 3) | _transformer("encoder_transformer", config)
    shapes["downsample.conv.weight"] = (d, d, 4)
    for branch, count in branches(codebooks).items():
        shapes[f"{branch}.input_proj.weight"] = (config.codebook_dim, d, 1)
        for i in range(count):
            shapes[f"{branch}.layers.{i}.codebook.embed_sum"] = (CODEBOOK_SIZE, config.codebook_dim)
            shapes[f"{branch}.layers.{i}.codebook.cluster_usage"] = (CODEBOOK_SIZE,)
    return shapes


def all_shapes(config: MimiConfig) -> Shapes:
    channels, d = config.num_filters << len(STRIDES), config.hidden_size
    shapes = encoder_shapes(config, config.num_quantizers)
    for branch, count in branches(config.num_quantizers).items():
        shapes[f"{branch}.output_proj.weight"] = (d, config.codebook_dim, 1)
        shapes |= {f"{branch}.layers.{i}.codebook.initialized": (1,) for i in range(count)}
    shapes["upsample.conv.weight"] = (d, d // config.upsample_groups, 4)
    shapes |= _transformer("decoder_transformer", config) | _conv("decoder.layers.0", channels, d, 7)
    for stage, stride in enumerate(reversed(STRIDES)):
        channels //= 2
        shapes[f"decoder.layers.{3 * stage + 2}.conv.weight"] = (2 * channels, channels, 2 * stride)  # transposed
        shapes[f"decoder.layers.{3 * stage + 2}.conv.bias"] = (channels,)
        shapes |= _residual_block(f"decoder.layers.{3 * stage + 3}", channels)
    return shapes | _conv("decoder.layers.14", 1, channels, 3)


def _conv(name: str, outputs: int, inputs: int, width: int) -> Shapes:
    return {f"{name}.conv.weight": (outputs, inputs, width), f"{name}.conv.bias": (outputs,)}


def _residual_block(name: str, channels: int) -> Shapes:
    return _conv(f"{name}.block.1", channels // 2, channels, 3) | _conv(f"{name}.block.3", channels, channels // 2, 1)


def _transformer(name: str, config: MimiConfig) -> Shapes:
    d, wide = config.hidden_size, config.intermediate_size
    layer: Shapes = {"mlp.fc1.weight": (wide, d), "mlp.fc2.weight": (d, wide)}
    layer |= {f"self_attn.{part}_proj.weight": (d, d) for part in "qkvo"}
    layer |= {f"{part}_layer_scale.scale": (d,) for part in ("self_attn", "mlp")}
    layer |= {f"{part}_layernorm.{kind}": (d,) for part in ("input", "post_attention") for kind in ("weight", "bias")}
    return {
        f"{name}.layers.{i}.{part}": shape for i in range(config.num_hidden_layers) for part, shape in layer.items()
    }
