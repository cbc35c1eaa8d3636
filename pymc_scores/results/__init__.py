"""What a score returns: its steps, its terms and their errors, and the stored form."""
