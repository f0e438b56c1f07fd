"""One short file per experiment, on the defaults of its method."""
