//! As much of HTTP/1.1 as the API and the metadata service speak, on sockets that do not block.
//!
//! An async server would take longer to start than all the rest of this process.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags};

const LONGEST_HEAD: usize = 16 << 10;
const MOST_HEADERS: usize = 64;

#[derive(Debug, PartialEq)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// Their names are in lower case.
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }
}

pub struct Response {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Response {
    pub fn new(status: u16, kind: &str, body: impl ToString) -> Self {
        Self { status, headers: vec![("Content-Type", kind.into())], body: body.to_string() }
    }

    pub fn empty() -> Self {
        Self { status: 204, headers: Vec::new(), body: String::new() }
    }
}

pub struct Connection {
    socket: UnixStream,
    most_body: usize,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The client has been told to send the body that it holds back.
    was_invited: bool,
    /// It takes no more requests.
    is_closing: bool,
    has_ended: bool,
}

impl Connection {
    pub fn new(socket: UnixStream, most_body: usize) -> Self {
        let (input, output, was_invited, is_closing, has_ended) = Default::default();
        Self { socket, most_body, input, output, was_invited, is_closing, has_ended }
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(
            &self.socket,
            if self.output.is_empty() { PollFlags::IN } else { PollFlags::OUT },
        )
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended && self.output.is_empty()
    }

    /// Does what the socket allows. `answer` gets each request, or what is wrong with it.
    pub fn serve(&mut self, mut answer: impl FnMut(Result<Request, String>) -> Response) {
        if self.output.is_empty() {
            let mut buffer = [0; 4096];
            match self.socket.read(&mut buffer) {
                Ok(1..) if self.is_closing => {}
                Ok(count @ 1..) => self.input.extend(&buffer[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => self.has_ended = true,
            }
        }
        while self.flush()
            && !self.is_closing
            && let Some(request) = self.next().transpose()
        {
            self.is_closing |= request.is_err();
            let Response { status, mut headers, body } = answer(request);
            headers.extend((status != 204).then(|| ("Content-Length", body.len().to_string())));
            let headers = String::from_iter(
                headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")),
            );
            let fate = if self.is_closing { "close" } else { "keep-alive" };
            let head = format!(
                "HTTP/1.1 {status} \r\nServer: Firecracker API\r\nConnection: {fate}\r\n{headers}\r\n"
            );
            self.output = (head + &body).into();
        }
        if self.flush() && self.is_closing {
            // Closing with input unread would reset the connection, and could lose the answer.
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    /// Says whether all has been written.
    fn flush(&mut self) -> bool {
        while !self.output.is_empty() {
            match self.socket.write(&self.output) {
                Ok(count) => drop(self.output.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(_) => (self.output, self.is_closing, self.has_ended) = (Vec::new(), true, true),
            }
        }
        true
    }

    fn next(&mut self) -> Result<Option<Request>, String> {
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let start = match head.parse(&self.input[..self.input.len().min(LONGEST_HEAD)]) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(_) if self.input.len() < LONGEST_HEAD => return Ok(None),
            Ok(_) => {
                return Err(format!("the request's headers are longer than {LONGEST_HEAD} bytes"));
            }
            Err(error) => return Err(format!("the request is not HTTP: {error}")),
        };
        let target = head.path.unwrap_or_default();
        let path = target
            .strip_prefix("http://")
            .map_or(target, |rest| rest.find('/').map_or("", |at| &rest[at..]));
        let text = |it: &httparse::Header<'_>| {
            (it.name.to_lowercase(), String::from_utf8_lossy(it.value).into())
        };
        let (method, headers) =
            (head.method.unwrap_or_default().into(), head.headers.iter().map(text).collect());
        let mut request = Request { method, path: path.into(), headers, body: Vec::new() };
        if request.header("transfer-encoding").is_some_and(|it| it != "identity") {
            return Err("Transfer-Encoding is not implemented; send a Content-Length".into());
        }
        let length: usize = request
            .header("content-length")
            .unwrap_or("0")
            .parse()
            .or(Err("the Content-Length is no number"))?;
        if length > self.most_body {
            return Err(format!(
                "the body of {length} bytes is larger than the limit of {}",
                self.most_body
            ));
        }
        let Some(body) = self.input[start..].get(..length) else {
            if request.header("expect") == Some("100-continue")
                && !std::mem::replace(&mut self.was_invited, true)
            {
                self.output.extend(b"HTTP/1.1 100 \r\n\r\n");
            }
            return Ok(None);
        };
        request.body = body.into();
        let asked = request.header("connection").map(str::to_lowercase);
        self.is_closing = asked.map_or(head.version == Some(0), |it| it == "close");
        self.input.drain(..start + length);
        self.was_invited = false;
        Ok(Some(request))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn heard(bytes: &[u8], piece: usize) -> Vec<Result<(String, Vec<u8>), String>> {
        let ((near, mut far), mut heard) = (UnixStream::pair().unwrap(), Vec::new());
        near.set_nonblocking(true).unwrap();
        let mut connection = Connection::new(near, 100);
        for piece in bytes.chunks(piece) {
            far.write_all(piece).unwrap();
            connection.serve(|request| {
                heard.push(request.map(|it| (it.path, it.body)));
                Response::empty()
            });
        }
        heard
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn requests_are_the_same_however_they_are_cut(
            requests in prop::collection::vec(("/[a-z/]{0,9}", prop::collection::vec(any::<u8>(), 0..100)), 1..8),
            noise in prop::collection::vec(any::<u8>(), 0..50),
            piece in 1..500usize,
        ) {
            let head = |(path, body): &(String, Vec<u8>)| format!("PUT http://x{path} HTTP/1.1\r\ncontent-LENGTH: {}\r\n\r\n", body.len());
            let bytes = Vec::from_iter(requests.iter().flat_map(|it| head(it).into_bytes().into_iter().chain(it.1.clone())).chain(noise));
            let mut found = heard(&bytes, piece);
            found.pop_if(|last| last.is_err());
            prop_assert_eq!(found, Vec::from_iter(requests.into_iter().map(Ok)));
        }
    }

    #[test]
    fn what_is_too_long_is_refused_before_it_has_all_come() {
        let long = format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(LONGEST_HEAD));
        for request in [&long, "PUT / HTTP/1.1\r\nContent-Length: 101\r\n\r\n"] {
            assert!(
                matches!(&heard(request.as_bytes(), 1000)[..], [Err(why)] if why.contains("er than"))
            );
        }
    }
}
