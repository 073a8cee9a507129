"""What a node serves: HTTP on TCP and on its control socket, gRPC health, and metrics."""
