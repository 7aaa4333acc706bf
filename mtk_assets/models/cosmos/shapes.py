"""How a clip's size and its grid of ids follow from each other."""

from mtk_assets.errors import InputError

SPACE, TIME = 16, 8  # compression
CHUNK_FRAMES = 8

Grid = tuple[int, int, int]  # steps, rows and columns, in the order of the ids


def grid_of(frames: int, height: int, width: int) -> Grid:
    """Refuses what the model would cut or pad in silence. It pads 8 frames to 9 by repeating the seventh."""
    if frames != CHUNK_FRAMES and frames % TIME != 1:
        raise InputError("frames", f"got {frames}, but Cosmos takes 8, or 1 plus a multiple of 8.")
    if height % SPACE or width % SPACE or not height or not width:
        raise InputError("frames", f"are {width}x{height}, but each side must be a multiple of {SPACE}.")
    return 1 + frames // TIME, height // SPACE, width // SPACE
