"""Discovery, selection and conversion of the series in a DICOM export."""
