from tests.docs.test_guides import execute_examples, read_code_blocks


def test_the_guides_tests_pass(sandbox):
    namespace = execute_examples(*read_code_blocks("docs/guides/sessions.md", "python"))
    namespace["test_mail_needs_confirmation_after_both_reads"](sandbox)
    namespace["test_mail_goes_only_where_the_user_asked"](sandbox)
