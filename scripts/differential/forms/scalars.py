"""All scalar operators, casts and functions."""

from . import conditions, numbers, text, times
from .catalog import Catalog

SCALARS = Catalog()

conditions.add_comparisons(SCALARS)
conditions.add_logic(SCALARS)
conditions.add_choices(SCALARS)
numbers.add_arithmetic(SCALARS)
numbers.add_casts(SCALARS)
text.add_text(SCALARS)
times.add_time_arithmetic(SCALARS)
times.add_time_functions(SCALARS)
