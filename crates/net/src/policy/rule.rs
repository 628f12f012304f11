//! One rule: `HOST`, `*.DOMAIN`, `CIDR` or `host`, each with an optional `:PORT`, or `:PORT` alone.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use firesteel_proto::net::HOST_NAME;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::ranges::plain;
use crate::port::Ports;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub target: Target,
    /// Without them, every port, and ping.
    pub ports: Option<Ports>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Any,
    /// The host's loopback.
    Host,
    Range(IpNet),
    /// In lower case, without the last dot.
    Name(String),
    /// Every name below this one, but not itself.
    Below(String),
}

impl Target {
    pub fn has_name(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Below(domain) => name.strip_suffix(domain).is_some_and(|sub| sub.ends_with('.')),
            _ => false,
        }
    }
}

fn range(text: &str) -> Option<IpNet> {
    let text = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc();
    let (first, spare) = (plain(range.addr()), range.max_prefix_len() - range.prefix_len());
    Some(if first.is_ipv4() && spare <= 32 { IpNet::new_assert(first, 32 - spare) } else { range })
}

/// The name in lower case, if DNS could hold it.
pub fn domain(text: &str) -> Result<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    ensure!(name.is_ascii(), "{text:?} is not ASCII; write it in Punycode, with `xn--`");
    ensure!(!name.contains("//"), "{text:?} is a URL; give the host's name alone");
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.chars().all(allowed);
    // Otherwise a mistyped address would pass for a name, and match nothing.
    let is_number = name.rsplit('.').take(1).any(|last| last.chars().all(|c| c.is_ascii_digit()));
    ensure!(
        name.len() <= 253 && name.split('.').all(is_label) && !is_number,
        "{text:?} is not a host's name, an IP address or a range"
    );
    Ok(name)
}

impl FromStr for Rule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (target, ports) = match text.rsplit_once(':') {
            Some((target, ports)) if range(text).is_none() && !text.contains("//") => {
                (target, Some(ports.parse()?))
            }
            _ => (text, None),
        };
        let target = match (range(target), target.strip_prefix("*.")) {
            (Some(range), _) => Target::Range(range),
            (_, Some(below)) => Target::Below(domain(below)?),
            _ if target.is_empty() && ports.is_some() => Target::Any,
            _ => match &*domain(target)? {
                "host" | HOST_NAME => Target::Host,
                "localhost" => bail!("localhost is the guest itself; the host is `host:PORT`"),
                name => Target::Name(name.into()),
            },
        };
        Ok(Self { target, ports })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Any => Ok(()),
            Target::Host => f.write_str("host"),
            Target::Range(range) => {
                let is_single = range.prefix_len() == range.max_prefix_len();
                let text = if is_single { range.addr().to_string() } else { range.to_string() };
                let brackets = range.addr().is_ipv6() && self.ports.is_some();
                if brackets { write!(f, "[{text}]") } else { f.write_str(&text) }
            }
            Target::Name(name) => f.write_str(name),
            Target::Below(domain) => write!(f, "*.{domain}"),
        }?;
        self.ports.map_or(Ok(()), |ports| write!(f, ":{ports}"))
    }
}

impl TryFrom<String> for Rule {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl Rule {
    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let has =
            |own: Ports| other.ports.is_some_and(|it| own.first <= it.first && it.last <= own.last);
        self.ports.is_none_or(has)
            && match (&self.target, &other.target) {
                (Target::Any, _) => true,
                (Target::Range(own), Target::Range(it)) => own.contains(it),
                (own @ Target::Below(_), Target::Name(it) | Target::Below(it))
                    if own.has_name(it) =>
                {
                    true
                }
                (own, it) => own == it,
            }
    }
}
