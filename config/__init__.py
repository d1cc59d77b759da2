"""Ready-made configs. `prefetchd init` prints them."""
