import array
import math

from pydantic import BaseModel

from gateline import ToolRegistry
from gateline.testing import Sandbox
from tests.tools.test_callables import PNG, PNG_TEXT, Attachment, Opaque, read_tool


class Statistics(BaseModel):
    mean: float


async def test_cells_without_a_json_form_are_marked_and_the_rest_arrives():
    cells = [
        (math.nan, "NaN"),
        (-math.inf, "-Infinity"),
        (Statistics(mean=math.nan), {"mean": "NaN"}),
        (2**70, str(2**70)),
        ("a\ud800", "a\ufffd"),
        (Opaque(), "[not JSON: Opaque]"),
        (array.array("d", [1, math.nan]), [1, "NaN"]),
        (Attachment(PNG), {"data": {"base64": PNG_TEXT}}),
    ]

    @read_tool
    def compute(index: int) -> dict:
        return {"count": 3, "empty": None, "cell": cells[index][0]}

    async with Sandbox(ToolRegistry([compute])) as sandbox:
        for index, (_, expected) in enumerate(cells):
            result = await sandbox.call("compute", {"index": index})
            assert result.output, (index, result.for_model())
            assert result.output.unwrap_untrusted() == {"count": 3, "empty": None, "cell": expected}
