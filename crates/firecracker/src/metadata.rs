//! The metadata service: a JSON document that the host writes, and that the guest reads over HTTP.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use data_encoding::BASE64;
use ring::hmac;
use serde_json::Value;

use crate::config::{MmdsConfig, MmdsVersion};
use crate::http::{Request, Response};

const TOKEN_HEADERS: [&str; 2] = ["x-metadata-token", "x-aws-ec2-metadata-token"];
const LIFE_HEADERS: [&str; 2] =
    ["x-metadata-token-ttl-seconds", "x-aws-ec2-metadata-token-ttl-seconds"];
const LONGEST_LIFE: u64 = 21600;

/// It is answered with the status 413.
#[derive(Debug)]
pub struct TooLarge(usize);

impl std::fmt::Display for TooLarge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the MMDS limit of {} bytes is exceeded; --mmds-size-limit raises it", self.0)
    }
}

impl std::error::Error for TooLarge {}

pub struct Metadata {
    pub document: Option<Value>,
    limit: usize,
    /// A token is the time of its end, from `origin` on, and a signature. No snapshot holds these.
    secret: [u8; 32],
    origin: Instant,
}

/// RFC 7396
pub fn merge(target: &mut Value, patch: Value) {
    let Value::Object(changes) = patch else { return *target = patch };
    let mut fields =
        if let Value::Object(fields) = target.take() { fields } else { Default::default() };
    for (name, change) in changes {
        match change {
            Value::Null => drop(fields.remove(&name)),
            change => merge(fields.entry(name).or_insert(Value::Null), change),
        }
    }
    *target = fields.into();
}

pub fn text(status: u16, body: impl ToString) -> Response {
    Response::new(status, "text/plain", body)
}

impl Metadata {
    pub fn new(limit: usize) -> Self {
        Self { document: None, limit, secret: firesteel_proto::random(), origin: Instant::now() }
    }

    pub fn put(&mut self, document: Value) -> Result<()> {
        anyhow::ensure!(document.to_string().len() <= self.limit, TooLarge(self.limit));
        self.document = Some(document);
        Ok(())
    }

    pub fn patch(&mut self, patch: Value) -> Result<()> {
        let mut document = self
            .document
            .clone()
            .context("the MMDS data store is not initialized; PUT /mmds first")?;
        merge(&mut document, patch);
        self.put(document)
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.secret)
    }

    fn is_valid(&self, token: &str) -> bool {
        let bytes = BASE64.decode(token.as_bytes()).unwrap_or_default();
        bytes.split_first_chunk().is_some_and(|(end, tag)| {
            hmac::verify(&self.key(), end, tag).is_ok()
                && self.origin.elapsed() < Duration::from_millis(u64::from_be_bytes(*end))
        })
    }

    pub fn answer(&self, config: &MmdsConfig, request: &Request) -> Response {
        let path = String::from_iter(
            request.path.split('/').filter(|it| !it.is_empty()).flat_map(|it| ["/", it]),
        );
        let token = TOKEN_HEADERS.iter().find_map(|name| request.header(name));
        match &*request.method {
            "PUT" if request.header("x-forwarded-for").is_some() => {
                text(400, "a request with X-Forwarded-For gets no token")
            }
            "PUT" if path == "/latest/api/token" => self.new_token(request),
            "PUT" => text(404, format_args!("{path} is not found")),
            "GET"
                if config.version == MmdsVersion::V2
                    && !token.is_some_and(|it| self.is_valid(it)) =>
            {
                text(401, "this needs a valid X-metadata-token; PUT /latest/api/token gives one")
            }
            "GET" => self.look_up(
                &path,
                !config.imds_compat && request.header("accept") == Some("application/json"),
            ),
            _ => Response {
                headers: vec![("Allow", "GET, PUT".into())],
                ..text(405, "only GET and PUT are allowed")
            },
        }
    }

    fn new_token(&self, request: &Request) -> Response {
        let asked = LIFE_HEADERS
            .into_iter()
            .find_map(|name| Some((name, request.header(name)?.parse().ok()?)));
        let Some((name, seconds @ 1..=LONGEST_LIFE)) = asked else {
            return text(
                400,
                format_args!("give X-metadata-token-ttl-seconds, from 1 to {LONGEST_LIFE}"),
            );
        };
        let end = (self.origin.elapsed().as_millis() as u64 + 1000 * seconds).to_be_bytes();
        let mut response =
            text(200, BASE64.encode(&[&end, hmac::sign(&self.key(), &end).as_ref()].concat()));
        response.headers.push((name, seconds.to_string()));
        response
    }

    fn look_up(&self, path: &str, as_json: bool) -> Response {
        match self.document.as_ref().unwrap_or(&Value::Null).pointer(path) {
            None => text(404, format_args!("{path} is not found")),
            Some(value) if as_json => Response::new(200, "application/json", value),
            Some(Value::String(value)) => text(200, value),
            Some(Value::Object(fields)) => {
                let name = |(name, value): (&String, &Value)| {
                    format!("{name}{}", if value.is_object() { "/" } else { "" })
                };
                text(200, Vec::from_iter(fields.iter().map(name)).join("\n"))
            }
            Some(_) => {
                text(501, "only strings and objects can be shown as text; accept application/json")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_works_until_its_end_and_only_where_it_was_made() {
        let [mut here, there] = [0, 0].map(Metadata::new);
        let end = 5000u64.to_be_bytes();
        let token = BASE64.encode(&[&end, hmac::sign(&here.key(), &end).as_ref()].concat());
        assert!(here.is_valid(&token) && !there.is_valid(&token) && !here.is_valid(&token[4..]));
        here.origin -= Duration::from_secs(5);
        assert!(!here.is_valid(&token));
    }
}
