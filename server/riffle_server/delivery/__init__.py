"""A consumer's spans: planning, gathering and framing."""
