"""`python -m lightning_utils`."""

from lightning_utils.cli import main

if __name__ == "__main__":
    main()
