"""What every layer shares: messages, requests, replies and settings."""
