"""Scripts for the public benchmarks. Run them from the top of the repository, with `python -m`."""
