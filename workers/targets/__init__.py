"""What lies on a picture: objects, their masks, and maps."""
