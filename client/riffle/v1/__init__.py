"""Messages generated from proto/riffle/v1 by `make proto`."""
