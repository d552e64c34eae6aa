"""From a Change to a committed snapshot, through the one retry loop."""
