"""`scan: lazy`: a source is cut into extents by its listing alone, and its blocks are counted as they are needed."""
