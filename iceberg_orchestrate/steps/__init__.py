"""The Step and every guard; slices, sensors and the maintenance fan-out. No adapter holds table logic."""
