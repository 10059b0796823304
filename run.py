"""The same entry point as the installed `specpipe` command."""

from specpipe.cli import main

if __name__ == "__main__":
    main()
