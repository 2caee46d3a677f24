"""What the config dataclasses have in common."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from torchmpam.errors import InputError


@dataclass(frozen=True)
class Settings:
    """Immutable settings whose numbers are finite and positive, or zero in the fields named in ``may_be_zero``."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            numbers = value if isinstance(value, tuple | list) else [value]
            zero_is_fine = field.name in self.may_be_zero
            for number in numbers:
                if type(number) in (int, float) and not (0 < number < math.inf or (zero_is_fine and number == 0)):
                    wanted = "zero or more" if zero_is_fine else "positive"
                    raise InputError(f"{type(self).__name__}.{field.name} must be {wanted}, got {value}")
            if not numbers and not zero_is_fine:
                raise InputError(f"{type(self).__name__}.{field.name} must not be empty")
