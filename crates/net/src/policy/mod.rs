//! Where a guest may connect. By default that is the public internet, and nothing else.

pub(crate) mod ranges;
mod rule;
#[cfg(test)]
pub(crate) mod tests;

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use firesteel_proto::net::HOST;
use serde::{Deserialize, Serialize};

use self::ranges::{CLOSED, NEVER, find, plain};
pub use self::rule::{Rule, Target, domain};
use crate::port::Ports;

const MOST_RULES: usize = 4096;

/// `deny` comes first, then `allow_private`, then the closed ranges, and last `allow_only`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// Unless this is empty, the rest of the internet is closed, and so is DNS for it.
    pub allow_only: Vec<Rule>,
    pub allow_private: Vec<Rule>,
    pub deny: Vec<Rule>,
}

/// Where a guest wants to go.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    pub address: IpAddr,
    /// A ping has none.
    pub port: Option<u16>,
    /// The names that the guest has been given this address for, latest first.
    pub names: &'a [&'a str],
    /// Whether the address is one of the host's own.
    pub is_own: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objection {
    pub reason: String,
    /// The flag that would allow it.
    pub remedy: Option<String>,
}

fn objection<T>(reason: impl Into<String>, remedy: Option<String>) -> Result<T, Objection> {
    Err(Objection { reason: reason.into(), remedy })
}

impl Destination<'_> {
    fn matches(&self, rule: &Rule) -> bool {
        let on_port = |ports: Ports| self.port.is_some_and(|port| ports.iter().contains(&port));
        rule.ports.is_none_or(on_port)
            && match &rule.target {
                Target::Any => true,
                Target::Host => self.address == HOST,
                Target::Range(range) => {
                    self.address != HOST
                        && [self.address, plain(self.address)].iter().any(|a| range.contains(a))
                }
                by_name => self.names.iter().any(|name| by_name.has_name(name)),
            }
    }

    /// The narrowest rule that matches it.
    pub fn rule(&self, by_name: bool) -> Rule {
        let target = match self.names.first().filter(|_| by_name) {
            _ if self.address == HOST => Target::Host,
            Some(&name) => Target::Name(name.into()),
            None => Target::Range(plain(self.address).into()),
        };
        Rule { target, ports: self.port.map(Ports::one) }
    }
}

impl Policy {
    /// It allows one name, which never exists (RFC 6761).
    pub fn closed() -> Self {
        Self {
            allow_only: vec![Rule { target: Target::Name("invalid".into()), ports: None }],
            ..Self::default()
        }
    }

    pub fn is_closed(&self) -> bool {
        self.allow_private.is_empty() && self.allow_only == Self::closed().allow_only
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow_only.iter().chain(&self.allow_private).chain(&self.deny)
    }

    /// Refuses rules that could never do what they seem to.
    pub fn check(&self) -> Result<()> {
        ensure!(self.rules().count() <= MOST_RULES, "a policy has at most {MOST_RULES} rules");
        let within = |ranges: &[(ipnet::IpNet, &'static str)], rule: &Rule| match &rule.target {
            Target::Range(own) => ranges.iter().find(|(range, _)| range.contains(own)).map(|r| r.1),
            _ => None,
        };
        for rule in self.allow_only.iter().chain(&self.allow_private) {
            if let Some(kind) = within(&NEVER, rule) {
                bail!(
                    "no rule can open {rule}, {kind}; `--allow-private host:PORT` opens the host"
                );
            }
        }
        for rule in &self.allow_only {
            let kind =
                within(&CLOSED, rule).or((rule.target == Target::Host).then_some("the host"));
            if let Some(kind) = kind {
                bail!("--allow-only does not open {kind}; use `--allow-private {rule}`");
            }
        }
        for rule in &self.allow_private {
            ensure!(
                matches!(
                    (&rule.target, rule.ports),
                    (Target::Range(_), _) | (Target::Host, Some(_))
                ),
                "--allow-private takes an address, a range or `host:PORT`, not {rule}"
            );
        }
        Ok(())
    }

    /// Adds the rules of `more` that it lacks.
    pub fn extend(&mut self, more: &Self) {
        for (own, more) in [
            (&mut self.allow_only, &more.allow_only),
            (&mut self.allow_private, &more.allow_private),
            (&mut self.deny, &more.deny),
        ] {
            for rule in more {
                if !own.contains(rule) {
                    own.push(rule.clone());
                }
            }
        }
    }

    /// Has it allow nothing that `ceiling` does not. With no allowances of its own, it gets those.
    pub fn confine(&mut self, ceiling: &Self) -> Result<()> {
        let beyond = |own: &[Rule], most: &[Rule]| {
            own.iter().find(|it| !most.iter().any(|top| top.covers(it))).cloned()
        };
        let public = beyond(&self.allow_only, &ceiling.allow_only)
            .filter(|_| !ceiling.allow_only.is_empty() && !self.is_closed());
        if let Some(rule) = public.or(beyond(&self.allow_private, &ceiling.allow_private)) {
            bail!("{rule} is beyond what it may reach");
        }
        if self.allow_only.is_empty() {
            self.allow_only.clone_from(&ceiling.allow_only);
            if self.allow_private.is_empty() {
                self.allow_private.clone_from(&ceiling.allow_private);
            }
        }
        self.extend(&Self { deny: ceiling.deny.clone(), ..Self::default() });
        Ok(())
    }

    pub fn judge(&self, to: Destination<'_>) -> Result<(), Objection> {
        let address = plain(to.address);
        if let Some(kind) = find(&NEVER, address) {
            return objection(kind, None);
        }
        if let Some(rule) = self.deny.iter().find(|rule| to.matches(rule)) {
            return objection(format!("denied by --deny {rule}"), None);
        }
        if self.allow_private.iter().any(|rule| to.matches(rule)) {
            return Ok(());
        }
        let own = (to.is_own || to.address == HOST).then_some("the host itself");
        if let Some(kind) = own.or_else(|| find(&CLOSED, address)) {
            return objection(kind, Some(format!("--allow-private {}", to.rule(false))));
        }
        if self.allow_only.is_empty() || self.allow_only.iter().any(|rule| to.matches(rule)) {
            return Ok(());
        }
        objection("not on the allow-list", Some(format!("--allow-only {}", to.rule(true))))
    }

    /// Whether a name may be looked up. A query carries whatever the guest puts into it.
    pub fn judge_name(&self, name: &str) -> Result<(), Objection> {
        let names = |rule: &&Rule| rule.target.has_name(name);
        if let Some(rule) = self.deny.iter().filter(names).find(|rule| rule.ports.is_none()) {
            return objection(format!("denied by --deny {rule}"), None);
        }
        let lists = |rule: &Rule| rule.target == Target::Any || rule.target.has_name(name);
        if self.allow_only.is_empty() || self.allow_only.iter().any(lists) {
            return Ok(());
        }
        objection("not on the allow-list", domain(name).ok().map(|n| format!("--allow-only {n}")))
    }
}
