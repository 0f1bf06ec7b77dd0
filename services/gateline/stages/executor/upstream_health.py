"""Compares an imported toolset's published tools with its upstream, for `status` and lists of tools."""

from collections.abc import Callable

from gateline.core.control import Control
from gateline.stream.position import UpstreamReport
from gateline.tools import Toolset
from gateline.tools.imported.toolset import ImportedToolset


class UpstreamHealth:
    """Calls `on_change` whenever it replaces `report`, which is None while nothing is wrong."""

    def __init__(self, toolset: Toolset, on_change: Callable[[], None]) -> None:
        self._toolset = toolset if isinstance(toolset, ImportedToolset) else None
        self._on_change = on_change
        self.report: UpstreamReport | None = None

    @property
    def is_tracked(self) -> bool:
        return self._toolset is not None

    def track_catalog(self, control: Control) -> None:
        if toolset := self._toolset:
            toolset.published_tools = control.tools
            toolset.monitor.on_fetch = lambda: self._update_report(toolset, control)
            self._update_report(toolset, control)

    def _update_report(self, toolset: ImportedToolset, control: Control) -> None:
        changed_digests = {
            name: tool.imported["digest"]
            for name, tool in control.tools.items()
            if tool.imported and tool.toolset == toolset.monitor.toolset and toolset.has_changed(tool)
        }
        is_unavailable = toolset.monitor.unavailable_cause is not None
        report = (
            UpstreamReport(is_unavailable, changed_digests) if is_unavailable or changed_digests else None
        )
        if report != self.report:
            self.report = report
            self._on_change()
