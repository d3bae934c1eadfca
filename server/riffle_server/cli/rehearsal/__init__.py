"""The parts of `riffle demo`: its corpus, its processes, and the program that each rank runs."""
