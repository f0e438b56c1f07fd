"""The training loop and what it stands on. It knows no method by name."""
