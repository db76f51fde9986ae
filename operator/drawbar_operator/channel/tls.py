"""The certificate that agents know the operator by. Each pod is given it as its one trusted root."""

import asyncio.sslproto
import ssl
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from drawbar_api.names import OPERATOR_TLS_NAME

# A new certificate cuts off every running job, so this one outlasts the cluster.
_LIFETIME = timedelta(days=100 * 365)
# asyncio's own 256 KiB for each connection would be most of the operator's memory.
_READ_BUFFER_BYTES = 32 * 1024


@dataclass(frozen=True)
class Identity:
    certificate: str
    key: str

    def server_context(self) -> ssl.SSLContext:
        asyncio.sslproto.SSLProtocol.max_size = _READ_BUFFER_BYTES
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with tempfile.NamedTemporaryFile("w") as chain:
            chain.write(f"{self.certificate}\n{self.key}")
            chain.flush()
            context.load_cert_chain(chain.name)
        return context


def issue() -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, OPERATOR_TLS_NAME)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(OPERATOR_TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Identity(certificate.public_bytes(pem).decode(), private.decode())
