"""Reading what a user brings back from a card: an .om, and a profile."""
