"""What is kept on disk only for speed."""
