"""What starts runs and reports on them. It knows the assets only by what `definitions.py` hands it."""

from mtk_schedules.changes import Look, change_sensor
from mtk_schedules.schedules import scheduled
from mtk_schedules.webhook import webhook_sensors

__all__ = ["Look", "change_sensor", "scheduled", "webhook_sensors"]
