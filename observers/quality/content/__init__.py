"""Content checks: the voxels of each image must agree with its claimed sequence."""
