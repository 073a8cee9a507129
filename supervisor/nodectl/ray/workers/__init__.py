"""Finds the job or actor that owns each of Ray's workers, and why a worker has died."""
