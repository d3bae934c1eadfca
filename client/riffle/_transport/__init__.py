"""Calls to a server or its replicas: finding them, receiving spans and riding out faults."""
