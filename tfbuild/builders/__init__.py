"""The ways in which a plan becomes a wheel."""
