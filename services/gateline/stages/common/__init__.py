"""Code that the stages share: the `Gate` base class and `StageContext`."""
