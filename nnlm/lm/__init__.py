"""Language models at work: scoring, sampling, and mixing with n-grams and a cache."""
