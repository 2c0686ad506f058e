"""The one loop over arms and attempts."""
