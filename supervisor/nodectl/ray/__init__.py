"""All that nodectl knows of Ray. It runs `ray start` and speaks gRPC, and never imports Ray."""
