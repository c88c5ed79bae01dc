"""Printing benchmark results as Markdown tables."""


def print_row(*cells: object) -> None:
    """Print one row of `cells` at once, since the next may take minutes."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    """Start a table with the column `titles`. All columns but the first are right-aligned."""
    print()
    print_row(*titles)
    print(f"|---{'|--:' * (len(titles) - 1)}|")
