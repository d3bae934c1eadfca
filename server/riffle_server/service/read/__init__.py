"""The Read call: its protocol, its flow control and its frames."""
