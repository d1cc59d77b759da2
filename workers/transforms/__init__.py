"""The transforms: each draws its parameters and adds to a draft. `prefetch.transforms` names the built-in ones."""
