"""Turn long recordings into a manifest of transcribed clips."""
