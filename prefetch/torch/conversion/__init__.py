"""`convert`: a user's dataset runs as it is written, and the library calls in it are answered faster.

converter, loaders     the new loader
conversion, attempt    one batch in a worker, which is made again with fewer short cuts if one of them fails
interposing            puts our answers in place of the libraries' functions
calls, pillow_images   the answers to decoders, to `to_tensor`, and to Pillow's crops and resizes
composes               the answer to a `Compose`: it runs the `translation` of the `steps` that we know
descriptions           what tells one step's settings from another's
deferred               tensors that are rendered only when they are touched, or straight into the batch
agreement, trial       the comparison with the libraries on the user's own samples, and the report
"""
