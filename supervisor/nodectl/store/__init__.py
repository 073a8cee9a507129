"""What a node keeps in its state folder: what it runs, what happened, and what was written."""
