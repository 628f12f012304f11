//! Registries (OCI distribution-spec), with Docker's way to authenticate.

mod auth;
mod client;
mod credentials;
mod download;
mod login;
mod network;
mod pull;
mod push;
mod url;

pub use login::{login, logout};
pub use pull::Stranger;
pub use url::download;

/// The value of an environment variable, in the first of its spellings that is not empty.
fn setting(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

/// A server's words, made fit for one line of a terminal.
fn quoted(text: &str) -> String {
    text.trim().chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
