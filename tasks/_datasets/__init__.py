"""From a source to a manifest, splits and decoded pixels in the cache."""
