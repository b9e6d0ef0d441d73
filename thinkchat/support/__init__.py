"""Plumbing that knows nothing of chats: files, records, text and child processes."""
