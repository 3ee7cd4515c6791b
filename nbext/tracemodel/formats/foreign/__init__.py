"""What the formats of other tools share."""
