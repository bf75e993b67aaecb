//! A replication session, which tokio-postgres cannot open: the same address, TLS and password, and
//! then the streaming replication protocol.

use std::io;
use std::time::SystemTime;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::fallible_iterator::FallibleIterator;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connection::{PATIENCE, TEXT_FORMS, refused, unreachable, within};
use super::socket::{Socket, without_waiting};
use crate::config::Address;
use crate::error::Error;
use crate::tls::TlsMode;

/// From 1970 to 2000, where PostgreSQL's clock starts.
pub(super) const EPOCH_MICROS: i64 = 946_684_800_000_000;
const READ_BYTES: usize = 256 << 10;
/// postgres-protocol does not know this message.
const COPY_BOTH_TAG: u8 = b'W';

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for S {}

pub(super) struct WalSender {
    stream: Box<dyn Stream>,
    incoming: BytesMut,
    outgoing: BytesMut,
}

pub(super) enum Streamed {
    /// One message of the output plugin.
    Data(Bytes),
    /// Outside a transaction, every commit up to `lsn` has been sent.
    Keepalive { lsn: u64, wants_reply: bool },
}

pub(super) enum Failure {
    Said { code: String, message: String },
    Lost(io::Error),
    Other(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

impl Failure {
    fn said(body: &ErrorResponseBody) -> Self {
        let field = |wanted| {
            let found = body.fields().find(|field| Ok(field.type_() == wanted)).ok().flatten();
            found
                .map(|field| String::from_utf8_lossy(field.value_bytes()).into())
                .unwrap_or_default()
        };
        Self::Said { code: field(b'C'), message: field(b'M') }
    }

    pub fn explain(self, address: &Address) -> Error {
        match self {
            Self::Said { code, message } => refused(address, &code, &message),
            Self::Lost(error) => unreachable(address, error),
            Self::Other(error) => error,
        }
    }
}

async fn connect(address: &Address) -> Result<Box<dyn Stream>, Failure> {
    #[cfg(unix)]
    if let Some(folder) = &address.socket {
        let path = folder.join(format!(".s.PGSQL.{}", address.port));
        return Ok(Box::new(Socket::Watched(tokio::net::UnixStream::connect(path).await?)));
    }
    let plain = TcpStream::connect((&*address.host, address.port)).await?;
    plain.set_nodelay(true)?;
    let mut plain = Socket::Watched(plain);
    if address.tls.mode == TlsMode::Disable {
        return Ok(Box::new(plain));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    plain.write_all(&request).await?;
    match (plain.read_u8().await?, address.tls.mode) {
        (b'S', _) => {
            let mut tls =
                MakeRustlsConnect::new(address.tls.client_config().map_err(Failure::Other)?);
            let Ok(tls) =
                MakeTlsConnect::<Socket<TcpStream>>::make_tls_connect(&mut tls, &address.host);
            Ok(Box::new(tls.connect(plain).await?))
        }
        (_, TlsMode::Prefer) => Ok(Box::new(plain)),
        _ => Err(io::Error::other("the server does not support TLS").into()),
    }
}

impl WalSender {
    pub async fn open(address: &Address) -> Result<Self, Error> {
        let open = async {
            let (incoming, outgoing) = Default::default();
            let mut this = Self { stream: connect(address).await?, incoming, outgoing };
            this.log_in(address).await?;
            this.execute(TEXT_FORMS).await?;
            Ok::<_, Failure>(this)
        };
        within(PATIENCE, address, open).await?.map_err(|failure| failure.explain(address))
    }

    async fn log_in(
        &mut self,
        Address { user, password, database, .. }: &Address,
    ) -> Result<(), Failure> {
        let parameters = [
            ("user", &**user),
            ("database", database),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
            ("application_name", "rea"),
        ];
        frontend::startup_message(parameters, &mut self.outgoing)?;
        let password = password.as_deref().unwrap_or_default().as_bytes();
        let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
        loop {
            let (message, out) = (self.answer().await?, &mut self.outgoing);
            match message {
                Some(Message::AuthenticationCleartextPassword) => {
                    frontend::password_message(password, out)?
                }
                Some(Message::AuthenticationMd5Password(body)) => {
                    let hash = md5_hash(user.as_bytes(), password, body.salt());
                    frontend::password_message(hash.as_bytes(), out)?
                }
                Some(Message::AuthenticationSasl(_)) => {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)?
                }
                Some(Message::AuthenticationSaslContinue(body)) => {
                    scram.update(body.data())?;
                    frontend::sasl_response(scram.message(), out)?
                }
                Some(Message::AuthenticationSaslFinal(body)) => scram.finish(body.data())?,
                Some(Message::ReadyForQuery(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    /// Returns once the command has ended, or has begun to stream.
    pub async fn execute(&mut self, command: &str) -> Result<(), Failure> {
        frontend::query(command, &mut self.outgoing)?;
        while !matches!(self.answer().await?, None | Some(Message::ReadyForQuery(_))) {}
        Ok(())
    }

    /// The next message; `None` for the one that begins the stream.
    async fn answer(&mut self) -> Result<Option<Message>, Failure> {
        self.send().await?;
        loop {
            match Header::parse(&self.incoming)?
                .map(|header| (header.tag(), 1 + header.len() as usize))
            {
                Some((COPY_BOTH_TAG, length)) if self.incoming.len() >= length => {
                    self.incoming.advance(length);
                    return Ok(None);
                }
                _ => match self.parse()? {
                    None => self.receive().await?,
                    message => return Ok(message),
                },
            }
        }
    }

    fn parse(&mut self) -> Result<Option<Message>, Failure> {
        match Message::parse(&mut self.incoming)? {
            Some(Message::ErrorResponse(body)) => Err(Failure::said(&body)),
            message => Ok(message),
        }
    }

    /// Waits for more bytes. Cancelling it loses none.
    pub async fn receive(&mut self) -> io::Result<()> {
        if self.incoming.capacity() - self.incoming.len() < READ_BYTES / 4 {
            self.incoming.reserve(READ_BYTES);
        }
        match self.stream.read_buf(&mut self.incoming).await? {
            0 => Err(io::Error::other("it closed the connection")),
            _ => Ok(()),
        }
    }

    /// Receives what has arrived, and returns whether anything has.
    pub fn receive_now(&mut self) -> io::Result<bool> {
        Ok(without_waiting(self.receive()).transpose()?.is_some())
    }

    /// The next item among the bytes that have been received.
    pub fn take(&mut self) -> Result<Option<Streamed>, Failure> {
        loop {
            let mut body = match self.parse()? {
                None => return Ok(None),
                Some(Message::CopyData(body)) => body.into_bytes(),
                Some(Message::NoticeResponse(_) | Message::ParameterStatus(_)) => continue,
                Some(_) => return Err(io::Error::other("it ended the stream").into()),
            };
            return Ok(Some(match body.try_get_u8() {
                // Two positions and a time come first.
                Ok(b'w') if body.len() > 24 => Streamed::Data(body.split_off(24)),
                Ok(b'k') if body.len() >= 17 => {
                    Streamed::Keepalive { wants_reply: body[16] != 0, lsn: body.get_u64() }
                }
                _ => {
                    return Err(io::Error::other("it sent a message that rea does not know").into());
                }
            }));
        }
    }

    /// Queues word that the log before `lsn` is no longer needed.
    pub fn confirm(&mut self, lsn: u64, wants_reply: bool) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64;
        let mut status = vec![b'r'];
        // As written, flushed and applied.
        (0..3).for_each(|_| status.put_u64(lsn));
        status.put_i64(now - EPOCH_MICROS);
        status.put_u8(wants_reply.into());
        frontend::CopyData::new(&status[..]).expect("it is short").write(&mut self.outgoing);
    }

    /// Sends what is queued. Cancelling it loses nothing.
    pub async fn send(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.outgoing).await?;
        self.stream.flush().await
    }
}
