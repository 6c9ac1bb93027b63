"""Quality control: checks that a visit's voxels can support a measurement."""
