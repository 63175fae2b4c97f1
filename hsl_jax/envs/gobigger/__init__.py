"""GoBigger as pure functions. docs/gobigger.md describes the rules.

Axes: B environments, P players (agents first), K balls of a player, F food, M thorns or spores.
A leading axis of 2 is x and y. Simulator workers import `task`, so this file imports nothing.
"""
