"""What is known of the chips and of atc, as data with its sources, and the ways to ask it."""
