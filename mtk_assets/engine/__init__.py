"""Find how many video streams a model can serve, and build the engine for that many."""
