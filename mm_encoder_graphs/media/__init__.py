"""Turn images and videos into resized uint8 frames."""
