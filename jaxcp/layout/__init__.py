"""Token orders. An order decides how evenly the devices are loaded, and never the result."""
