//! The command line's way to a server.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::body::Body;
use axum::http::{Request, Response, Uri, header};
use firesteel_engine::Engine;
use futures_util::TryStreamExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::error::ApiError;
use crate::{bodies, listen, tls, tunnel};

const CONNECT: Duration = Duration::from_secs(20);

pub struct Client {
    url: String,
    way: Way,
    token: Option<String>,
    runtime: Runtime,
}

enum Way {
    Socket(PathBuf),
    Tcp(Uri, Option<TlsConnector>),
}

/// Text as one part of a path or a query.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

async fn ask(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Body>,
) -> Result<Response<Incoming>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}

impl Client {
    /// `url` starts with `https://`, `http://` or `unix://`.
    pub fn new(url: &str, token: Option<String>) -> Result<Self> {
        let way = match url.split_once("://") {
            Some(("unix", path)) => Way::Socket(path.into()),
            Some((scheme @ ("http" | "https"), _)) => {
                let uri: Uri = url.parse().with_context(|| format!("{url} is no URL"))?;
                Way::Tcp(uri, (scheme == "https").then(tls::connector).transpose()?)
            }
            Some(("node", _)) if let Some(trust) = tls::NODES.get() => {
                Way::Tcp(url.parse()?, Some(trust.clone().into()))
            }
            _ => bail!("{url:?} does not start with https://, http:// or unix://"),
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { url: url.into(), way, token: token.map(|it| it.trim().into()), runtime })
    }

    async fn exchange(&self, request: Request<Body>) -> Result<Response<Incoming>> {
        let (uri, tls) = match &self.way {
            Way::Socket(path) => {
                return ask(
                    tokio::net::UnixStream::connect(&listen::short_path(path)?.0).await?,
                    request,
                )
                .await;
            }
            Way::Tcp(uri, tls) => (uri, tls),
        };
        let (host, usual) = (
            uri.host().unwrap_or_default().trim_matches(['[', ']']),
            if tls.is_some() { 443 } else { 80 },
        );
        let stream = tokio::time::timeout(
            CONNECT,
            tokio::net::TcpStream::connect((host, uri.port_u16().unwrap_or(usual))),
        )
        .await??;
        listen::tune(&stream)?;
        match tls {
            Some(tls) => {
                let host = if uri.scheme_str() == Some("node") { tls::NODE_NAME } else { host };
                ask(tls.connect(host.to_owned().try_into()?, stream).await?, request).await
            }
            None => ask(stream, request).await,
        }
    }

    /// An answer that tells of an error is one.
    fn send(&self, method: &str, path: &str, body: Body) -> Result<Response<Incoming>> {
        let (host, prefix) = match &self.way {
            Way::Socket(_) => ("localhost", ""),
            Way::Tcp(uri, _) => {
                (uri.authority().map_or("", |it| it.as_str()), uri.path().trim_end_matches('/'))
            }
        };
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{prefix}{path}"))
            .header(header::HOST, host);
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if path == tunnel::PATH {
            request = request
                .header(header::CONNECTION, "upgrade")
                .header(header::UPGRADE, tunnel::PROTOCOL);
        }
        let response = self
            .runtime
            .block_on(async {
                let answer = self.exchange(request.body(body)?);
                // An upgrade is answered at once, unless the link has been cut.
                if path == tunnel::PATH {
                    tokio::time::timeout(CONNECT, answer).await?
                } else {
                    answer.await
                }
            })
            .with_context(|| format!("cannot reach {}", self.url))?;
        let status = response.status();
        if status.as_u16() >= 300 {
            let said = serde_json::from_reader::<_, ApiError>(self.reader(response).take(1 << 20));
            bail!(said.map_or(format!("{} has answered {status}", self.url), |it| {
                it.message.replace(|c: char| c.is_control() && c != '\n', "")
            }));
        }
        Ok(response)
    }

    fn reader(&self, response: Response<Incoming>) -> impl Read + use<> {
        let chunks =
            Body::new(response.into_body()).into_data_stream().map_err(std::io::Error::other);
        SyncIoBridge::new_with_handle(StreamReader::new(chunks), self.runtime.handle().clone())
    }

    fn parse<T: DeserializeOwned>(&self, response: Response<Incoming>) -> Result<T> {
        let text = std::io::read_to_string(self.reader(response))?;
        serde_json::from_str(if text.is_empty() { "null" } else { &text })
            .with_context(|| format!("cannot read the answer of {}", self.url))
    }

    pub fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        input: &impl Serialize,
    ) -> Result<T> {
        let body = Some(serde_json::to_vec(input)?).filter(|it| it != b"null").unwrap_or_default();
        self.parse(self.send(method, path, body.into())?)
    }

    /// Every page of a listing.
    pub fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct Page<T> {
            items: Vec<T>,
            next: Option<String>,
        }
        let (mut all, mut next) = (Vec::new(), Some(String::new()));
        while let Some(after) = next {
            let page: Page<T> =
                self.call("GET", &format!("{path}?limit=1000&after={}", escape(&after)), &())?;
            all.extend(page.items);
            next = page.next;
        }
        Ok(all)
    }

    /// Posts what `write` writes.
    pub fn upload<T: DeserializeOwned>(
        &self,
        path: &str,
        write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Result<T> {
        let body = {
            let _within = self.runtime.enter();
            Body::from_stream(bodies::written((), write))
        };
        self.parse(self.send("POST", path, body)?)
    }

    pub fn download(&self, path: &str) -> Result<impl Read + use<>> {
        Ok(self.reader(self.send("GET", path, Body::empty())?))
    }

    /// Posts, and gives `take` each event of the answer until it has a result.
    pub fn follow<E: DeserializeOwned, T>(
        &self,
        path: &str,
        input: &impl Serialize,
        mut take: impl FnMut(E) -> Option<T>,
    ) -> Result<T> {
        for line in BufReader::new(self.reader(self.send(
            "POST",
            path,
            serde_json::to_vec(input)?.into(),
        )?))
        .lines()
        {
            if let Some(result) = line?
                .strip_prefix("data: ")
                .map(serde_json::from_str)
                .transpose()?
                .and_then(&mut take)
            {
                return Ok(result);
            }
        }
        bail!("{} has hung up", self.url)
    }

    /// One whose VMs are the server's.
    pub fn engine(self: Arc<Self>) -> Engine {
        Engine::remote(move || {
            let (response, (near, far)) =
                (self.send("GET", tunnel::PATH, Body::empty())?, UnixStream::pair()?);
            ensure!(
                response.status() == 101,
                "{} is no firesteel server, or a proxy does not pass upgrades on",
                self.url
            );
            self.runtime.spawn(async {
                tunnel::carry(tunnel::unblocked(far)?, hyper::upgrade::on(response).await?).await
            });
            Ok(near)
        })
    }
}
