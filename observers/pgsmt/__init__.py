"""PGSMT, the progression-guided spatiotemporal memory transformer."""
