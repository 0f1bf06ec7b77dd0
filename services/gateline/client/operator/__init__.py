"""The operator's client: the only writer of the control topics and the only holder of the grant key."""

from gateline.client.operator.data_loss import DataLossError
from gateline.client.operator.operator import WARNING_PREFIX, Operator, PartialApplyError

__all__ = ["WARNING_PREFIX", "DataLossError", "Operator", "PartialApplyError"]
