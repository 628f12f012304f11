//! Requests to one repository of one registry, through redirects and authentication.

use std::fs::File;
use std::io::Seek;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use serde_json::Value;
use ureq::Body;
use ureq::http::header::{AUTHORIZATION, HeaderName, LOCATION, WWW_AUTHENTICATE};
use ureq::http::{Method, Request, Response, StatusCode, Uri};

use super::credentials::{self, Credentials};
use super::network::Network;
use super::{auth, quoted};
use crate::manifest::read_document;
use crate::reference::DOCKER_HUB;

const REDIRECTS: usize = 10;
/// How long to wait before each new try, when a server is busy or a download breaks.
pub const PAUSES: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(1)];

pub struct Client {
    network: Network,
    registry: String,
    /// Where the API's paths start.
    base: Uri,
    repository: Option<String>,
    /// What its tokens are to allow.
    pub actions: &'static str,
    session: Mutex<Session>,
}

#[derive(Default)]
struct Session {
    /// Looked up at the first challenge, so that an open registry runs no helper.
    credentials: Option<Option<Credentials>>,
    authorization: Option<String>,
}

impl Client {
    pub fn for_repository(registry: &str, repository: String) -> Result<Self> {
        Self::new(registry, Some(repository), Session::default(), None)
    }

    /// Without `stranger`, it is for a mirror, and has no credentials.
    pub fn for_stranger(
        registry: &str,
        repository: String,
        stranger: Option<&super::Stranger>,
    ) -> Result<Self> {
        let login = stranger.and_then(|it| it.login.clone());
        let credentials =
            Some(login.map(|(user, password)| Credentials::Password { user, password }));
        Self::new(
            registry,
            Some(repository),
            Session { credentials, authorization: None },
            stranger.map(|it| it.proxy),
        )
    }

    pub fn for_login(registry: &str, credentials: Credentials) -> Result<Self> {
        Self::new(
            registry,
            None,
            Session { credentials: Some(Some(credentials)), authorization: None },
            None,
        )
    }

    fn new(
        registry: &str,
        repository: Option<String>,
        session: Session,
        socks: Option<std::net::SocketAddr>,
    ) -> Result<Self> {
        let network = Network::new(registry, socks)?;
        let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
        // A server that wants TLS hangs up on plain HTTP, or calls it a bad request.
        let is_plain = network.is_local && {
            let ping = network.send(Request::get(format!("http://{host}/v2/")).body(())?);
            ping.is_ok_and(|response| response.status() != StatusCode::BAD_REQUEST)
        };
        let scheme = if is_plain { "http" } else { "https" };
        let folder = repository.as_ref().map(|path| format!("{path}/")).unwrap_or_default();
        let base = format!("{scheme}://{host}/v2/{folder}").parse()?;
        Ok(Self {
            network,
            registry: registry.to_owned(),
            base,
            repository,
            actions: "pull",
            session: session.into(),
        })
    }

    /// Gets a path below the repository. Any answer but a success is an error.
    pub fn get(&self, path: &str, headers: &[(HeaderName, &str)]) -> Result<Response<Body>> {
        self.send(Method::GET, self.locate(path)?, headers, None)
    }

    /// Resolves a path below the repository, or a Location header.
    pub fn locate(&self, path: &str) -> Result<Uri> {
        join(&self.base, if path.is_empty() { self.base.path() } else { path })
            .context("a URL is not valid")
    }

    /// Like [`Self::get`], except that 404 is an answer to HEAD.
    pub fn send(
        &self,
        method: Method,
        mut uri: Uri,
        headers: &[(HeaderName, &str)],
        body: Option<&File>,
    ) -> Result<Response<Body>> {
        let (mut redirects, mut challenges, mut pauses) = (0..REDIRECTS, 0..2, PAUSES.iter());
        loop {
            // The registry's credentials are not for the storage that it redirects to.
            let is_registry = origin(&uri) == origin(&self.base);
            let sent = is_registry.then(|| self.session().authorization.clone()).flatten();
            let mut request = Request::builder().method(&method).uri(&uri);
            for (name, value) in
                headers.iter().cloned().chain(sent.as_deref().map(|sent| (AUTHORIZATION, sent)))
            {
                request = request.header(name, value);
            }
            let response = match body {
                Some(mut file) => {
                    file.rewind()?;
                    self.network.send(request.body(file)?)?
                }
                None if method == Method::POST => self.network.send(request.body("")?)?,
                None => self.network.send(request.body(())?)?,
            };
            match response.status().as_u16() {
                200..=299 => return Ok(response),
                404 if method == Method::HEAD => return Ok(response),
                301 | 302 | 303 | 307 | 308 => {
                    redirects.next().context("the registry redirects in circles")?;
                    let location =
                        response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
                    uri = location
                        .and_then(|to| join(&uri, to))
                        .context("a redirect has no valid URL")?;
                }
                401 if is_registry
                    && challenges.next().is_some()
                    && self.authenticate(&response, sent.as_ref())? => {}
                500 | 502 | 503 | 504 if let Some(pause) = pauses.next() => thread::sleep(*pause),
                _ if is_registry => return Err(self.refusal(response)),
                _ => bail!("{} answered {}", uri.host().unwrap_or_default(), complaint(response)),
            }
        }
    }

    /// Whether there is now something new to try. One thread renews a token for all.
    fn authenticate(&self, response: &Response<Body>, sent: Option<&String>) -> Result<bool> {
        let mut session = self.session();
        if session.authorization.as_ref() != sent {
            return Ok(true);
        }
        if session.credentials.is_none() {
            session.credentials = Some(credentials::find(&self.registry)?);
        }
        let challenges =
            response.headers().get_all(WWW_AUTHENTICATE).iter().flat_map(|value| value.to_str());
        let challenges = Vec::from_iter(challenges).join(",");
        let scope =
            self.repository.as_ref().map(|path| format!("repository:{path}:{}", self.actions));
        let credentials = session.credentials.as_ref().and_then(Option::as_ref);
        let answer = auth::answer(&self.network, &challenges, scope.as_deref(), credentials)?;
        let is_new = answer.is_some() && answer.as_ref() != sent;
        session.authorization = answer;
        Ok(is_new)
    }

    fn refusal(&self, response: Response<Body>) -> Error {
        let (registry, status) = (&self.registry, response.status().as_u16());
        let complaint = complaint(response);
        let has_credentials = matches!(self.session().credentials, Some(Some(_)));
        match status {
            401 | 403 if self.repository.is_none() => {
                anyhow!("the user name or password was refused")
            }
            401 | 403 if has_credentials => anyhow!(
                "{registry} refused the stored credentials, or has no such repository ({complaint}); \
                 check the name, or run `firesteel login {registry}` again"
            ),
            401 | 403 => anyhow!(
                "{registry} wants credentials, or has no such repository ({complaint}); \
                 check the name, or run `firesteel login {registry}`"
            ),
            404 => anyhow!("not found on {registry} ({complaint})"),
            429 => anyhow!(
                "{registry} limits the rate of pulls ({complaint}); wait, log in, or use a mirror"
            ),
            _ => anyhow!("{registry} answered {complaint}"),
        }
    }

    fn session(&self) -> std::sync::MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The status of a failed request, with the server's message if it has the spec's form.
pub fn complaint(response: Response<Body>) -> String {
    let status = response.status();
    let body = read_document(response.into_body().into_reader()).unwrap_or_default();
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    match json["errors"][0]["message"].as_str() {
        Some(message) => format!("{}: {}", status.as_u16(), quoted(message)),
        None => status.to_string(),
    }
}

fn origin(uri: &Uri) -> (Option<&str>, Option<String>, u16) {
    let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    (uri.scheme_str(), uri.host().map(str::to_ascii_lowercase), uri.port_u16().unwrap_or(usual))
}

/// Resolves a Location header. Dot segments are left to the server.
fn join(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, host) = (base.scheme_str()?, base.authority()?);
    let has_scheme = location.split(['/', '?']).next()?.ends_with(':');
    let url = match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{host}{location}"),
        [b'?', ..] => format!("{scheme}://{host}{}{location}", base.path()),
        _ => format!("{scheme}://{host}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    url.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_may_be_relative() {
        let base = "https://a.test:8/v2/x?q=1".parse().unwrap();
        for (location, expected) in [
            ("http://b.test/y?s=a:/", "http://b.test/y?s=a:/"),
            ("//b.test/y", "https://b.test/y"),
            ("/y?u=https://c", "https://a.test:8/y?u=https://c"),
            ("?r=2", "https://a.test:8/v2/x?r=2"),
            ("y", "https://a.test:8/v2/y"),
        ] {
            assert_eq!(join(&base, location).unwrap().to_string(), expected);
        }
    }
}
