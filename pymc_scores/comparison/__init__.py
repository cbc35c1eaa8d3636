"""Results, and the tables and score factors that compare them."""
