"""What is needed to interpret a batch's pixels and labels."""

from typing import Any

from prefetch.config.sections import Output


class Legend:
    """The form of its images, and the names of its labels. It is no dataclass, so that trainers do not look inside."""

    def __init__(
        self, output: Output, normalization: tuple[list[float], list[float]], classes: list[Any], is_deep: bool = False
    ) -> None:
        self.output, self.normalization, self.classes, self.is_deep = output, normalization, classes, is_deep
