"""`python -m manyheads`."""

from manyheads.cli.main import main  # pyright: ignore[reportMissingImports]

if __name__ == "__main__":
    main()
