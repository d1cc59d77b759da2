"""Video. Frame n is the nth frame that a plain decode from the start shows.

`probing` makes a video's `FrameTable` once, for the index. With it, `decoder` goes straight to the packets that a frame
needs. Only those two modules and `containers` import PyAV, which is an extra.
"""
