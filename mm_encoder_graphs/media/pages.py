from .picture_files import pages as pages
