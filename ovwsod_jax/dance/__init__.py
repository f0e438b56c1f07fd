"""DANCE: a detector from image-level tags (Guo et al., arXiv 2509.08289)."""
