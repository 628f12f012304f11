//! How a request leaves this machine: TLS and its roots, proxies, and plain HTTP for loopback.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ureq::http::{Request, Response, Uri};
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, AsSendBody, Body, Proxy, ProxyProtocol};

use super::{credentials, setting};
use crate::sys;

const CONNECT: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(60);

/// Connections on behalf of one registry. Each agent is made when it is first needed.
pub struct Network {
    registry: String,
    /// Only a registry on loopback may send us to loopback without TLS.
    pub is_local: bool,
    /// If given, every connection goes through it.
    socks: Option<Proxy>,
    plain: OnceLock<Agent>,
    direct: OnceLock<Agent>,
    proxied: OnceLock<Agent>,
}

impl Network {
    pub fn new(registry: &str, socks: Option<std::net::SocketAddr>) -> Result<Self> {
        sys::use_builtin_resolvers();
        let is_local = is_loopback(&format!("https://{registry}").parse()?);
        let [plain, direct, proxied] = Default::default();
        Ok(Self {
            registry: registry.to_owned(),
            is_local,
            socks: socks.map(socks_proxy).transpose()?,
            plain,
            direct,
            proxied,
        })
    }

    /// Sends one request, and follows no redirect.
    pub fn send(&self, request: Request<impl AsSendBody>) -> Result<Response<Body>> {
        let uri = request.uri();
        let host = uri.authority().context("a URL has no host")?.to_string();
        let proxy = if self.socks.is_some() { None } else { proxy_for(uri)? };
        let is_secure = uri.scheme_str() == Some("https");
        let route = proxy.as_ref().map(|proxy| format!(" through the proxy {}", proxy.host()));
        let agent = if is_secure {
            let slot = if proxy.is_some() { &self.proxied } else { &self.direct };
            slot.get_or_init(|| agent(proxy.or(self.socks.clone()), self.roots()))
        } else {
            ensure!(
                self.is_local && is_loopback(uri) && uri.scheme_str() == Some("http"),
                "{} points to {host} without TLS, which is allowed only on loopback",
                self.registry
            );
            self.plain.get_or_init(|| agent(self.socks.clone(), Vec::new()))
        };
        agent.run(request).map_err(|error| {
            let tls = match &error {
                ureq::Error::Rustls(error) => Some(error),
                ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
                _ => None,
            };
            let cause = match (tls, &error) {
                (Some(rustls::Error::InvalidCertificate(cause)), _) => anyhow!(
                    "its certificate is not trusted ({cause}); name a private CA in SSL_CERT_FILE"
                ),
                (Some(rustls::Error::InvalidMessage(_)), _) => {
                    anyhow!("it does not speak TLS, and plain HTTP is allowed only on loopback")
                }
                (_, ureq::Error::Io(error)) => anyhow!("{error}"),
                _ => anyhow!("{error}"),
            };
            cause.context(format!("cannot reach {host}{}", route.unwrap_or_default()))
        })
    }

    /// The system's CAs or those that the environment names, and Docker's for this registry.
    fn roots(&self) -> Vec<Certificate<'static>> {
        let mut found = rustls_native_certs::load_native_certs().certs;
        let dockers = [Some(PathBuf::from("/etc/docker")), credentials::folder().ok()];
        for folder in
            dockers.iter().flatten().map(|folder| folder.join("certs.d").join(&self.registry))
        {
            let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            for file in files.filter(|file| file.extension().is_some_and(|end| end == "crt")) {
                found.extend(
                    rustls_native_certs::load_certs_from_paths(Some(&file), None::<&Path>).certs,
                );
            }
        }
        found.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
    }
}

pub fn socks_proxy(address: std::net::SocketAddr) -> Result<Proxy> {
    Ok(Proxy::new(&format!("socks5h://{address}"))?)
}

pub fn agent(proxy: Option<Proxy>, roots: Vec<Certificate<'static>>) -> Agent {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is small and hashes layers too"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(roots.into());
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .user_agent(concat!("firesteel/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections_per_host(8)
        .timeout_connect(Some(CONNECT))
        .timeout_per_read(Some(SILENCE))
        .timeout_per_write(Some(SILENCE))
        .build()
        .new_agent()
}

fn address(uri: &Uri) -> Option<IpAddr> {
    uri.host()?.trim_matches(['[', ']']).parse().ok()
}

pub fn is_loopback(uri: &Uri) -> bool {
    uri.host() == Some("localhost") || address(uri).is_some_and(|address| address.is_loopback())
}

/// Reads the environment as Docker does. ureq's own reading differs, and skips what it cannot use.
fn proxy_for(uri: &Uri) -> Result<Option<Proxy>> {
    let exempt = setting(&["NO_PROXY", "no_proxy"]).unwrap_or_default();
    let url = setting(&["HTTPS_PROXY", "https_proxy"]);
    let Some(url) = url.filter(|_| !is_loopback(uri) && !is_exempt(uri, &exempt)) else {
        return Ok(None);
    };
    let proxy = Proxy::new(url.trim()).ok();
    let is_http =
        |proxy: &Proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
    // The value may hold a password, so it is not shown.
    proxy.filter(is_http).map(Some).context("HTTPS_PROXY is not an http:// or https:// URL")
}

/// An entry is `*`, a network, or a host or domain with an optional port.
fn is_exempt(uri: &Uri, list: &str) -> bool {
    let host = uri.host().unwrap_or_default().to_ascii_lowercase();
    let with_port = format!("{host}:{}", uri.port_u16().unwrap_or(443));
    let in_network = |entry: &str| {
        let (network, bits) = entry.split_once('/')?;
        let difference = match (network.parse().ok()?, address(uri)?) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return None,
        };
        Some(difference >= bits.parse().ok()?)
    };
    list.to_ascii_lowercase().split([',', ' ']).filter(|entry| !entry.is_empty()).any(|entry| {
        let domain = entry.trim_start_matches(['*', '.']);
        let is_within = |name: &str| {
            name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        entry == "*" || in_network(entry) == Some(true) || is_within(&host) || is_within(&with_port)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_takes_domains_ports_and_networks() {
        let exempt =
            |host: &str, list| is_exempt(&format!("https://{host}/").parse().unwrap(), list);
        for list in ["*", "corp.test", ".corp.test", "*.CORP.test", "a.test, hub.corp.test:443"] {
            assert!(exempt("hub.corp.test", list), "{list}");
        }
        for list in ["", "orp.test", "hub.corp.test:5000", "hub", "192.0.2.0/24"] {
            assert!(!exempt("hub.corp.test", list), "{list}");
        }
        assert!(exempt("192.0.2.7:5000", "192.0.2.0/24"));
        assert!(!exempt("198.51.100.7", "192.0.2.0/24"));
        assert!(exempt("[2001:db8::1]", "2001:db8::/32"));
    }

    #[test]
    fn only_loopback_counts_as_loopback() {
        let is = |host: &str| is_loopback(&format!("http://{host}/").parse().unwrap());
        assert!(["localhost:5000", "127.0.0.1", "127.8.9.1:1", "[::1]:5000"].map(is) == [true; 4]);
        assert!(
            ["localhost.test", "127.0.0.1.test", "192.0.2.1", "127.0.0.1@a.test"].map(is)
                == [false; 4]
        );
    }
}
