//! Downloading a file that is in no registry.

use std::io::Read;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use ureq::tls::Certificate;

use super::client::complaint;
use super::network::{agent, socks_proxy};

/// Gives the content, and its Last-Modified header. Each connection goes through the SOCKS proxy, if given.
pub fn download(
    url: &str,
    proxy: Option<SocketAddr>,
) -> Result<(impl Read + Send + use<>, Option<String>)> {
    crate::sys::use_builtin_resolvers();
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let proxy = proxy.map(socks_proxy).transpose()?;
    let response = agent(proxy, roots).get(url).config().max_redirects(10).build().call()?;
    ensure!(response.status().is_success(), "the server answered {}", complaint(response));
    let time = response
        .headers()
        .get("last-modified")
        .and_then(|value| value.to_str().ok())
        .map(String::from);
    Ok((response.into_body().into_reader(), time))
}
