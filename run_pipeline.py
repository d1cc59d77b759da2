#!/usr/bin/env python3
"""The `prefetchd` command line, runnable from a checkout."""

from prefetch.commands.app import main

if __name__ == "__main__":
    main()
