"""Show what the gateway is doing, in its status, its metrics and the dashboard."""
