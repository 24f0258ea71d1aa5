"""From a finished NNAPI model to the graph.

The graph is made of TFLite's builtins, in their stock forms where there is a choice: float16 is computed in float32,
NCHW goes through transposes, and explicit padding is a PAD. Each family of operations has a module of rules.
"""

from nnkiln.nnapi.translation import (  # noqa: F401 (these register the rules)
    control_flow,
    detection,
    elementwise,
    filters,
    movement,
    recurrent,
    reductions,
    regions,
)
from nnkiln.nnapi.translation.scope import Answers, Question, Translation, translate

__all__ = ["Answers", "Question", "Translation", "translate"]
