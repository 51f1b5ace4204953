"""Prints figures as Markdown tables, and keeps count of the targets that were missed."""

import math


class Report:
    def __init__(self):
        self.missed = []

    def table(self, title, header, rows):
        print(f"\n## {title}\n")
        for row in [header, ["---"] * len(header), *rows]:
            print("| " + " | ".join(map(_cell, row)) + " |", flush=True)
        print()

    def target(self, name, value, *, least=-math.inf, most=math.inf):
        met = least <= value <= most
        bound = f"at least {least}" if least > -math.inf else f"at most {most}"
        print(f"{'met' if met else 'MISSED'}: {name} is {_cell(value)}, and should be {bound}", flush=True)
        if not met:
            self.missed.append(name)


def _cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.2f}"
