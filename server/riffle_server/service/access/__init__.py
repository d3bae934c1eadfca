"""Who may connect, and which recipes they may open."""
