"""What each operator's derivative reads, from shapes, dtypes, device and `requires_grad` alone."""

from inspector.analysis.estimators.formulas import attention, elementwise, layers, matmuls
from inspector.analysis.estimators.formulas.registry import FORMULAS, NotCoveredError, Op

__all__ = ["FORMULAS", "NotCoveredError", "Op", "attention", "elementwise", "layers", "matmuls"]
