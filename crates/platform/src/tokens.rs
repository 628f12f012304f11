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

#[derive(Clone, Debug, Serialize, Deserialize)]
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

    /// Gives its secret.
    pub fn create(&self, name: &str, tenant: &str, life: Duration, grant: Grant) -> Result<String> {
        check_name("token name", name)
            .and(check_name("tenant name", tenant))
            .and(grant.policy.check())?;
        ensure!(
            self.list()?.iter().all(|it| it.name != name),
            "a token named {name} exists; revoke it, or choose another name"
        );
        let (secret, created) =
            (format!("{TOKEN_PREFIX}{}", BASE64URL_NOPAD.encode(&random::<32>())), seconds_now());
        // Beyond the year 9999, no date can be written.
        let expires = created
            .checked_add(life.as_secs())
            .filter(|&it| it < 1 << 37)
            .context("it would expire too late")?;
        self.0
            .put(
                &Self::key(&secret),
                &Token { name: name.into(), tenant: tenant.into(), created, expires, grant },
            )
            .map(|()| secret)
    }

    /// A revocation holds at once.
    pub fn find(&self, key: &str) -> Result<Option<Token>> {
        self.0.recall(key)
    }

    pub fn list(&self) -> Result<Vec<Token>> {
        let mut all = self.0.all()?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    pub fn revoke(&self, name: &str) -> Result<()> {
        let mut was_there = false;
        for key in self.0.names()? {
            if self.0.get(&key)?.is_some_and(|it| it.name == name) {
                was_there |= self.0.remove(&key)?;
            }
        }
        ensure!(was_there, "there is no token {name}; `firesteel token ls` lists them");
        self.0.sync()
    }
}
