"""List, probe and decode video, audio and images."""
