"""Training: the strategies and their searches, the recipe, and the loop on one replica or many."""
