"""The private server, which a client starts on its own machine."""
