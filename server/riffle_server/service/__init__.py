"""The gRPC service: consumers, jobs, access and metrics."""
