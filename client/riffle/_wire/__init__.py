"""What the client and the server share: messages, the layout of batches, and errors."""

DEFAULT_PORT = 7470
