"""The daemon: the collector, and the sockets and processes around it. It never imports a dataset or OpenCV."""
