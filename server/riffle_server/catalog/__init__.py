"""What a recipe holds: listing, scanning, snapshots and schemas."""
