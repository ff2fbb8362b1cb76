"""Learning what changes Z: factors, energies, and the tables that lead into them."""
