"""The manual's state diagrams are made from the table. Run this file to draw them again."""

import re
from pathlib import Path

from loopgroup._socket.states import INPUT_MOVES, OUTPUT_MOVES

PAGE = Path(__file__).parents[2] / "docs" / "channels.md"
DIAGRAM = re.compile(r"```mermaid\n.*?```", re.S)


def diagram(moves):
    events = {}
    for (state, event), target in moves.items():
        events.setdefault((state, target), []).append(event.value)
    states = list(type(next(iter(moves.values()))))
    # To mermaid, a semicolon ends the line.
    lines = [f"{state.name}: {state.name}<br>{state.value.replace(';', ',')}" for state in states]
    lines.append(f"[*] --> {states[0].name}")
    lines += [f"{a.name} --> {b.name}: {' / '.join(names)}" for (a, b), names in events.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```"


def test_the_manuals_diagrams_are_the_table():
    assert DIAGRAM.findall(PAGE.read_text()) == [diagram(OUTPUT_MOVES), diagram(INPUT_MOVES)]


if __name__ == "__main__":
    tables = iter([OUTPUT_MOVES, INPUT_MOVES])
    PAGE.write_text(DIAGRAM.sub(lambda _: diagram(next(tables)), PAGE.read_text()))
