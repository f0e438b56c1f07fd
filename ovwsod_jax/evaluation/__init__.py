"""Scoring detections against annotated boxes."""
