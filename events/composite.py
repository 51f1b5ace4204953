"""A composite is a macro of tool calls. Its schema and templates are foreign JSON, and are stored as text."""

from mcpyard.events.aggregate import Aggregate, Event, Value, event


class Step(Value, frozen=True, kw_only=True):
    id: str
    client: str
    tool: str
    arguments: str


class Recipe(Value, frozen=True, kw_only=True):
    description: str
    input_schema: str
    steps: tuple[Step, ...]


class Composite(Aggregate):
    KIND = "composite"

    def clear(self) -> None:
        self.recipe: Recipe | None = None

    def set(self, recipe: Recipe) -> None:
        if recipe != self.recipe:
            self.record(CompositeSet, recipe=recipe)

    def delete(self) -> None:
        self.record(CompositeDeleted)


@event("composite.set")
class CompositeSet(Event):
    recipe: Recipe

    def apply(self, composite: Composite) -> None:
        composite.recipe = self.recipe


@event("composite.deleted")
class CompositeDeleted(Event):
    def apply(self, composite: Composite) -> None:
        composite.clear()
