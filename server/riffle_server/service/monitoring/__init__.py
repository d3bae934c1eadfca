"""What a server tells of itself: logs, status, metrics and the page."""
