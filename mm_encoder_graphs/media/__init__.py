"""From image and video files to resized uint8 frames."""
