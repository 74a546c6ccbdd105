"""From a BuildConfig to a cached plan, and the files that hold plans."""
