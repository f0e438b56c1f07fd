"""CoDet: an open-vocabulary detector from boxes for some classes, and captions."""
