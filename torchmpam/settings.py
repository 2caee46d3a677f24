"""What the config dataclasses have in common."""

import sys
from dataclasses import dataclass, fields
from typing import Annotated, ClassVar

import msgspec

from torchmpam.errors import InputError

_POSITIVE = list[Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]]
_ZERO_OR_MORE = list[Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]]


@dataclass(frozen=True)
class Settings:
    """Immutable settings whose numbers are finite and positive, or zero in the fields named in ``may_be_zero``."""

    may_be_zero: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            value, name = getattr(self, field.name), f"{type(self).__name__}.{field.name}"
            items, zero_is_fine = value if isinstance(value, tuple | list) else [value], field.name in self.may_be_zero
            if not items and not zero_is_fine:
                raise InputError(f"{name} must not be empty")
            try:
                msgspec.convert(
                    [each for each in items if type(each) in (int, float)], _ZERO_OR_MORE if zero_is_fine else _POSITIVE
                )
            except msgspec.ValidationError:
                raise InputError(
                    f"{name} must be {'zero or more' if zero_is_fine else 'positive'}, got {value}"
                ) from None
