"""Writers for NIfTI, DICOM-SEG, xarray and NetCDF."""
