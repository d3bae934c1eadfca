"""The parts of `riffle demo`: its corpus, its processes, and the programs that those run."""
