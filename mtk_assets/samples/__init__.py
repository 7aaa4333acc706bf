"""Sample video and speech, for the demo, the stand-ins and `mtk doctor`."""

from pathlib import Path

SAMPLES = Path(__file__).parent
