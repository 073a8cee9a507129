"""Reports a disk that is nearly full or hung."""
