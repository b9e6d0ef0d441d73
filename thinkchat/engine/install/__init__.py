"""Installing the engine. Setup reads `variant` before any library is there."""
