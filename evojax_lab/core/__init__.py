"""The contracts, and what every other layer shares."""
