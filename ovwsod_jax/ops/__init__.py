"""Pure array functions on one image, with fixed shapes and explicit masks."""
