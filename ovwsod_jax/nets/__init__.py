"""Backbones, and the loading of their pretrained weights."""
