//! Serves `GET /metrics`, one request a connection.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{Shutdown, shutdown};
use tracing::info;

use crate::accounts::Counter;
use crate::deadline::Timed;
use crate::listener::ACCEPT_PAUSE;
use crate::server::Server;
use crate::spawn_vital;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const EXCHANGE_TIME: Duration = Duration::from_secs(5);

/// The listening socket, if the policy asks for one, with the address as the policy gave it.
#[derive(Default)]
pub struct Exporter(Option<(SocketAddr, TcpListener)>);

impl Exporter {
    /// Moves to `wanted`. If that fails, it listens where it did.
    pub fn listen(&mut self, wanted: Option<SocketAddr>, server: &Arc<Server>) -> Result<()> {
        let current = self.0.as_ref().map(|(address, _)| *address);
        if wanted == current {
            return Ok(());
        }
        // The new address may overlap the old one, which must therefore go first.
        self.rebind(wanted, server).inspect_err(|_| {
            let _ = self.rebind(current, server);
        })
    }

    fn rebind(&mut self, address: Option<SocketAddr>, server: &Arc<Server>) -> Result<()> {
        if let Some((_, socket)) = self.0.take() {
            // This frees the port, and ends the thread's `accept`.
            shutdown(socket.as_raw_fd(), Shutdown::Both)?;
        }
        let Some(address) = address else {
            return Ok(());
        };
        let socket = TcpListener::bind(address)
            .with_context(|| format!("cannot serve metrics on {address}"))?;
        info!("serving http://{}/metrics", socket.local_addr()?);
        let (copy, server) = (socket.try_clone()?, Arc::clone(server));
        self.0 = Some((address, socket));
        spawn_vital("metrics", move || accept(&copy, &server))
    }
}

fn accept(socket: &TcpListener, server: &Arc<Server>) {
    let open = Counter::default();
    for stream in socket.incoming() {
        match (stream, open.take(MAX_CONNECTIONS)) {
            (Ok(stream), Some(slot)) => {
                let server = Arc::clone(server);
                let serve = move || drop((respond(&stream, &server), slot));
                let _ = thread::Builder::new().spawn(serve);
            }
            (Ok(_), None) => {}
            (Err(error), _) if error.kind() == io::ErrorKind::InvalidInput => return,
            (Err(_), _) => thread::sleep(ACCEPT_PAUSE),
        }
    }
}

fn respond(stream: &TcpStream, server: &Server) -> io::Result<()> {
    let mut stream = Timed::new(stream, EXCHANGE_TIME);
    let (status, body) = match read_request(&mut stream)? {
        None => (
            "400 Bad Request",
            "The request is malformed or too long.\n".into(),
        ),
        Some((method, _)) if method != "GET" => ("405 Method Not Allowed", "Use GET.\n".into()),
        Some((_, path)) if path != "/metrics" => ("404 Not Found", "See /metrics.\n".into()),
        Some(_) => ("200 OK", super::render(server)),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes())
}

/// The method, and the path without its query.
fn read_request(stream: &mut impl Read) -> io::Result<Option<(String, String)>> {
    let (mut buffer, mut filled) = ([0; MAX_REQUEST_BYTES], 0);
    loop {
        let read = stream.read(&mut buffer[filled..])?;
        filled += read;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.map(Into::into).zip(path.map(Into::into)));
            }
            Ok(httparse::Status::Partial) if read > 0 && filled < buffer.len() => {}
            _ => return Ok(None),
        }
    }
}
