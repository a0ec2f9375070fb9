"""Values with their history, and the notes that a model keeps.

`events` says what is recorded, `codec` how a value is written down, and `source` what the model
sees.
"""

from turnfold.state.values.source import ValueSource
from turnfold.state.values.values import TimedValue, Values, as_json, storable

__all__ = ["TimedValue", "ValueSource", "Values", "as_json", "storable"]
