"""On-disk storage: timelines, training caches and exports."""
