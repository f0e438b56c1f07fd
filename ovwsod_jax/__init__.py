"""Object detectors from photographs that carry only tags or captions."""
