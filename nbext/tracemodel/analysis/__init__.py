"""Pure functions of logs. Private."""
