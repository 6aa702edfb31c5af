from .preprocess import NoProcessor as NoProcessor
