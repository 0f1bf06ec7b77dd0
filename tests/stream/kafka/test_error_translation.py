import pytest
from aiokafka.errors import TopicAuthorizationFailedError

from gateline.core.errors import CredentialError
from gateline.stream.kafka.clients import translate_errors


def test_a_denied_operation_names_the_topic_and_the_possible_causes():
    expected = r"lacks the permission, or has been retired .*audit\.acme"
    with pytest.raises(CredentialError, match=expected), translate_errors():
        raise TopicAuthorizationFailedError("audit.acme")
