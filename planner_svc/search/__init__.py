"""The search finds the placement that costs least. It knows tables of costs, and no hardware."""
