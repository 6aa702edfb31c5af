from .sources import warn_about as warn_about
