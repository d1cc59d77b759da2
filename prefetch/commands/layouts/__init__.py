"""The layouts that `prefetchd init` knows. Each is a function from a `Download` to its `Finding`s."""
