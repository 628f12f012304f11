//! TLS, for both ends.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// In the certificate of every node of a cluster, whatever its address.
pub const NODE_NAME: &str = "node.cluster.firesteel";

/// For `node://` URLs.
pub static NODES: OnceLock<Arc<ClientConfig>> = OnceLock::new();

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and hashes layers too"
)]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    let certificates = certificates
        .with_context(|| format!("cannot read certificates from {}", chain.display()))?;
    let secret = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a key from {}", key.display()))?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    Ok(Arc::new(
        config
            .with_single_cert(certificates, secret)
            .context("cannot use the certificate and its key")?,
    )
    .into())
}

/// It trusts the system's CAs, or those in `SSL_CERT_FILE`.
pub fn connector() -> Result<TlsConnector> {
    Ok(trusting(rustls_native_certs::load_native_certs().certs)?.into())
}

/// From now on, a node is whoever has a certificate for [`NODE_NAME`] from this CA.
pub fn trust_nodes(authority: &Path) -> Result<Arc<ClientConfig>> {
    let certificate = CertificateDer::from_pem_file(authority)
        .with_context(|| format!("cannot read a certificate from {}", authority.display()))?;
    let config = trusting(vec![certificate])?;
    Ok(NODES.get_or_init(|| config).clone())
}

fn trusting(authorities: Vec<CertificateDer>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    let config =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()))
}
