"""Converting files, directories, DICOM exports and BIDS studies."""
