"""Issues the certificates of brokers and clients."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class CertificateAuthority:
    def __init__(self, file):
        self.file, self._key = file, ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=test authority")
        key_usage = x509.KeyUsage(*[False] * 5, True, False, False, False)  # Only `key_cert_sign`.
        extensions = [x509.BasicConstraints(ca=True, path_length=None), key_usage]
        file.write_bytes(self._sign_certificate(self._name, self._key, extensions))

    def issue_certificate(self, file, subject, address=None):
        """Write a new key and its certificate into `file`."""
        key = ec.generate_private_key(ec.SECP256R1())
        extensions = [x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])] if address else []
        certificate = self._sign_certificate(x509.Name.from_rfc4514_string(subject), key, extensions)
        file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate)
        return file

    def _sign_certificate(self, subject, key, critical_extensions):
        now, day = datetime.now(UTC), timedelta(1)
        builder = (
            x509.CertificateBuilder(
                self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        for extension in critical_extensions:
            builder = builder.add_extension(extension, True)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)
