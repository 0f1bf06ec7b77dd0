from tests.docs.test_guides import execute_examples, read_code_blocks


def test_the_guides_tool_declares_a_subject_and_a_retention():
    tool_example, _ = read_code_blocks("docs/guides/erasure.md", "python")
    manifest = execute_examples(tool_example)["get_customer"].capability_manifest
    assert (manifest["subject"], manifest["retention"]) == ("customer_id", "90d")
