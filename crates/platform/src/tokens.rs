//! Tokens. Each is stored under the hash of its secret, which is itself kept nowhere.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64URL_NOPAD;
use firesteel_engine::{Document, check_name};
use firesteel_image::Digest;
use firesteel_proto::random;
use serde::{Deserialize, Serialize};

use crate::drawer::Drawer;
use crate::{Grant, seconds_now};

pub const TOKEN_PREFIX: &str = "fst_";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    pub tenant: String,
    /// In seconds since the Unix epoch, like `expires`.
    pub created: u64,
    pub expires: u64,
    pub grant: Grant,
}

impl Document for Token {
    const FILE: &str = "tokens";
    const FORMAT: u32 = 1;
}

impl Token {
    /// With its secret.
    pub fn mint(name: &str, tenant: &str, life: Duration, grant: Grant) -> Result<(String, Self)> {
        check_name("token name", name)
            .and(check_name("tenant name", tenant))
            .and(grant.policy.check())?;
        let (secret, created) =
            (format!("{TOKEN_PREFIX}{}", BASE64URL_NOPAD.encode(&random::<32>())), seconds_now());
        // Beyond the year 9999, no date can be written.
        let expires = created
            .checked_add(life.as_secs())
            .filter(|&it| it < 1 << 37)
            .context("it would expire too late")?;
        Ok((secret, Self { name: name.into(), tenant: tenant.into(), created, expires, grant }))
    }

    pub fn has_expired(&self) -> bool {
        seconds_now() >= self.expires
    }
}

pub struct Tokens(Drawer<Token>);

impl Tokens {
    /// What the token with this secret is stored under.
    pub fn key(secret: &str) -> String {
        Digest::of(secret.as_bytes()).hex()
    }

    pub fn of(home: &Path) -> Self {
        Self(Drawer::within(&crate::folder(home)))
    }

    pub fn put(&self, key: &str, token: &Token) -> Result<()> {
        self.0.put(key, token)
    }

    /// Removes those that are not to be kept, each judged with its key. Says whether there were any.
    pub fn retain(&self, keep: impl Fn(&str, &Token) -> bool) -> Result<bool> {
        let mut was_there = false;
        for key in self.0.names()? {
            if self.0.get(&key)?.is_some_and(|it| !keep(&key, &it)) {
                was_there |= self.0.remove(&key)?;
            }
        }
        if was_there { self.0.sync().map(|()| true) } else { Ok(false) }
    }

    /// A revocation holds at once.
    pub fn find(&self, key: &str) -> Result<Option<Token>> {
        self.0.recall(key)
    }
}

/// Where tokens are made and ended.
pub trait Keyring {
    /// Gives its secret.
    fn create(&self, name: &str, tenant: &str, life: Duration, grant: Grant) -> Result<String>;
    fn list(&self) -> Result<Vec<Token>>;
    fn revoke(&self, name: &str) -> Result<()>;
}

impl Keyring for Tokens {
    fn create(&self, name: &str, tenant: &str, life: Duration, grant: Grant) -> Result<String> {
        let (secret, token) = Token::mint(name, tenant, life, grant)?;
        ensure!(
            self.list()?.iter().all(|it| it.name != name),
            "a token named {name} exists; revoke it, or choose another name"
        );
        self.put(&Self::key(&secret), &token).map(|()| secret)
    }

    fn list(&self) -> Result<Vec<Token>> {
        let mut all = self.0.all()?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    fn revoke(&self, name: &str) -> Result<()> {
        let was_there = self.retain(|_, it| it.name != name)?;
        ensure!(was_there, "there is no token {name}; `firesteel token ls` lists them");
        Ok(())
    }
}
