"""Make throwaway certificate authorities, as the files and flags that a user would have."""

import ssl

import trustme

from evener.rpc.auth import Credentials


def issue(folder, *names, authority=None):
    """Write a certificate for the hosts `names`, its key and its CA's certificate into `folder`.

    Return their paths as `Credentials`. Without an `authority`, a new one signs the certificate.
    """
    authority = authority or trustme.CA()
    certificate = authority.issue_cert(*names)
    folder.mkdir(exist_ok=True)
    files = Credentials(cert=folder / "cert.pem", key=folder / "key.pem", ca=folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(files.cert)
    certificate.private_key_pem.write_to_path(files.key)
    authority.cert_pem.write_to_path(files.ca)
    return files


def tls_flags(prefix, files):
    """Return --PREFIX-cert, --PREFIX-key and --PREFIX-ca, for each path that `files` has."""
    given = {name: getattr(files, name) for name in ("cert", "key", "ca")}
    return [f"--{prefix}-{name}={path}" for name, path in given.items() if path]


def https_context(files):
    """Return a client's SSL context that trusts the CA in `files`, and shows any certificate."""
    context = ssl.create_default_context(cafile=files.ca)
    if files.cert:
        context.load_cert_chain(files.cert, files.key)
    return context
