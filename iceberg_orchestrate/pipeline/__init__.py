"""What every orchestrator needs, so that no adapter holds table logic."""
