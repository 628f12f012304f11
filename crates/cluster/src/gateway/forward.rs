//! Passing one request on to one node.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::Response;
use firesteel_server::extension::{Answer, ApiError, Code, end_to_end, small_body};
use futures_util::{StreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use super::Gateway;
use super::locate::AT_ONCE;
use super::members::Member;
use crate::peers::{self, BRIEF, HEADER, Order};

/// A body of a known length up to this is held, so that it can be sent to another node.
const HELD: u64 = 64 << 10;

#[derive(Clone)]
pub struct Head {
    pub method: Method,
    /// With its query.
    pub path: String,
    pub headers: HeaderMap,
}

pub struct Call {
    pub head: Head,
    whole: Option<Bytes>,
    flowing: Option<Body>,
    upgrade: Option<OnUpgrade>,
}

/// No answer has come.
pub struct Lost {
    pub was_sent: bool,
    error: ApiError,
}

impl From<Lost> for ApiError {
    fn from(lost: Lost) -> Self {
        lost.error
    }
}

impl Head {
    /// A request of the gateway's own, with the caller's credentials.
    pub fn get(&self, path: String) -> Self {
        let mut headers = self.headers.clone();
        for name in [header::CONTENT_LENGTH, header::UPGRADE, header::CONNECTION] {
            headers.remove(name);
        }
        Self { method: Method::GET, path, headers }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn query(&self, name: &str) -> Option<String> {
        let pairs: Vec<(String, String)> =
            serde_urlencoded::from_str(self.path.split_once('?')?.1).ok()?;
        pairs.into_iter().find(|it| it.0 == name).map(|it| it.1)
    }

    pub fn with(self, body: Body) -> Call {
        let whole = body.is_end_stream().then(Bytes::new);
        Call { head: self, whole, flowing: Some(body), upgrade: None }
    }
}

impl Call {
    pub fn new(request: Request) -> Self {
        let (mut parts, body) = request.into_parts();
        end_to_end(&mut parts.headers, true);
        parts.headers.remove(HEADER);
        parts.headers.remove(header::EXPECT);
        let path = parts.uri.path_and_query().map_or("/", |it| it.as_str()).into();
        let head = Head { method: parts.method, path, headers: parts.headers };
        Self { upgrade: parts.extensions.remove(), ..head.with(body) }
    }

    /// Holds the body if it is short.
    pub async fn settle(&mut self) -> Answer<()> {
        let length = self.flowing.as_ref().and_then(|it| it.size_hint().exact());
        if length.is_some_and(|it| it <= HELD) { self.body().await.map(drop) } else { Ok(()) }
    }

    /// All of it, within the API's limit for JSON.
    pub async fn body(&mut self) -> Answer<Bytes> {
        if self.whole.is_none() {
            self.whole = Some(small_body(self.take_body()).await?);
        }
        Ok(self.whole.clone().unwrap_or_default())
    }

    /// If it is not as it should be, a node says so.
    pub async fn json(&mut self) -> Answer<serde_json::Value> {
        let body = self.body().await?;
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        Ok(serde_json::from_slice(text).unwrap_or_default())
    }

    pub fn take_body(&mut self) -> Body {
        self.whole.clone().map(Body::from).or(self.flowing.take()).unwrap_or_default()
    }

    pub fn can_repeat(&self) -> bool {
        self.whole.is_some()
    }
}

/// With its body at hand, which is parsed if it is JSON.
pub async fn read(response: Response) -> Answer<(Response, serde_json::Value)> {
    let (head, body) = response.into_parts();
    let body = peers::bytes(body).await.map_err(|error| Code::BadGateway.saying(error))?;
    let value = serde_json::from_slice(&body).unwrap_or_default();
    Ok((Response::from_parts(head, body.into()), value))
}

impl Gateway {
    pub(super) async fn send(
        &self,
        member: &Member,
        call: &mut Call,
        order: Option<&Order>,
    ) -> Result<Response, Lost> {
        let uri = format!("https://{}{}", member.report().address, call.head.path).parse::<Uri>();
        let invalid = |_| Lost {
            was_sent: true,
            error: Code::InvalidRequest.saying("the path is not valid"),
        };
        let mut request = Request::new(call.take_body());
        (*request.method_mut(), *request.uri_mut()) =
            (call.head.method.clone(), uri.map_err(invalid)?);
        request.headers_mut().clone_from(&call.head.headers);
        order.and_then(|it| request.headers_mut().insert(HEADER, self.peers.seal(it)));
        let lapse = async {
            while member.is_heard() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.peers.send(request) => outcome.map_err(|error| !error.is_connect()),
            () = lapse => Err(true),
        };
        let mut response = outcome.map_err(|was_sent| {
            let error = if was_sent {
                let name = &member.name;
                Code::BadGateway
                    .saying(format_args!("the node {name} has not answered, and may have done it"))
            } else {
                member.suspect();
                member.unreachable()
            };
            Lost { was_sent, error }
        })?;
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        end_to_end(response.headers_mut(), is_upgrade);
        if let Some(near) = call.upgrade.take_if(|_| is_upgrade) {
            let far = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                let [mut near, mut far] =
                    <[_; 2]>::from(tokio::try_join!(near, far)?).map(TokioIo::new);
                anyhow::Ok(tokio::io::copy_bidirectional(&mut near, &mut far).await?)
            });
        }
        if let Ok(name) = member.name.parse() {
            response.headers_mut().insert("firesteel-node", name);
        }
        Ok(response)
    }

    /// The answer of each of these nodes to a request that has no body, in their order.
    pub(super) async fn send_to_all(
        &'static self,
        members: Vec<Arc<Member>>,
        head: &Head,
    ) -> Vec<(Arc<Member>, Option<(Response, serde_json::Value)>)> {
        let ask = |member: Arc<Member>| async move {
            let answer = async {
                let mut call = head.clone().with(Body::empty());
                read(self.send(&member, &mut call, None).await.ok()?).await.ok()
            };
            let answer = tokio::time::timeout(BRIEF * 4, answer).await.ok().flatten();
            (member, answer)
        };
        stream::iter(members).map(ask).buffered(AT_ONCE).collect().await
    }
}
