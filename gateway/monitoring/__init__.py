"""What the gateway shows of itself: its status, its metrics and the dashboard."""
