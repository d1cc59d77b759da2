"""The only code that touches pixels, and the only code that needs OpenCV."""
