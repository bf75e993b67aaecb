//! The connection on which the server sends its binlog: the same address, TLS and password as any
//! session's, and then bare packets. mysql_async would unpack each compressed transaction whole, and
//! panics at some damage.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use mysql_common::collations::CollationId;
use mysql_common::constants::{CapabilityFlags as Capability, Command};
use mysql_common::io::ParseBuf;
use mysql_common::packets::{
    AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest,
};
use mysql_common::proto::MySerialize;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::bytes::little_endian;
use crate::config::Address;
use crate::error::Result;
use crate::source::mysql::connection::{Failure, MAX_PACKET_BYTES, PATIENCE, within};
use crate::tls::TlsMode;

const READ_BYTES: usize = 256 << 10;
const FRAME_HEADER_BYTES: usize = 4;
/// A packet goes on in the frame after one of this length.
const FULL_FRAME_BYTES: usize = 0xff_ffff;

const OK: u8 = 0;
const MORE_DATA: u8 = 1;
const END_OR_SWITCH: u8 = 0xfe;
const ERROR: u8 = 0xff;
/// The steps of `caching_sha2_password`.
const ASK_FOR_KEY: u8 = 2;
const SCRAMBLE_ACCEPTED: u8 = 3;
const PASSWORD_NEEDED: u8 = 4;

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

pub(super) struct Dump {
    socket: Box<dyn Socket>,
    incoming: BytesMut,
    /// The full frames of a packet whose last has yet to come.
    begun: Vec<u8>,
    /// Of the next frame that is sent.
    sequence: u8,
}

fn broken(cause: &str) -> Failure {
    Failure::Broken(cause.into())
}

fn unexpected() -> Failure {
    broken("the server sent an unexpected packet")
}

async fn connect(address: &Address) -> io::Result<Box<dyn Socket>> {
    #[cfg(unix)]
    if let Some(path) = &address.socket {
        return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
    }
    let socket = TcpStream::connect((&*address.host, address.port)).await?;
    socket.set_nodelay(true)?;
    Ok(Box::new(socket))
}

impl Dump {
    /// A session has logged in before it, and has explained what could be wrong with the account.
    pub async fn open(address: &Address) -> Result<Self> {
        let wants_tls = address.tls.mode != TlsMode::Disable && address.socket.is_none();
        let tls = wants_tls.then(|| address.tls.client_config()).transpose()?;
        within(PATIENCE, Self::log_in(address, tls)).await.map_err(|failure| failure.at(address))
    }

    async fn log_in(address: &Address, tls: Option<ClientConfig>) -> Result<Self, Failure> {
        let (incoming, begun, sequence) = Default::default();
        let mut this = Self { socket: connect(address).await?, incoming, begun, sequence };
        let greeting = this.packet(PATIENCE).await?;
        let greeting: HandshakePacket<'_> = ParseBuf(&greeting).parse(())?;
        let mut capabilities = greeting.capabilities()
            & (Capability::CLIENT_PROTOCOL_41
                | Capability::CLIENT_SECURE_CONNECTION
                | Capability::CLIENT_LONG_PASSWORD
                | Capability::CLIENT_TRANSACTIONS
                | Capability::CLIENT_PLUGIN_AUTH);
        match tls {
            Some(tls) if greeting.capabilities().contains(Capability::CLIENT_SSL) => {
                capabilities |= Capability::CLIENT_SSL;
                this = this.encrypt(capabilities, tls, &address.host).await?;
            }
            Some(_) if address.tls.mode > TlsMode::Prefer => {
                return Err(broken("it offers no TLS"));
            }
            _ => {}
        }
        let plugin = match greeting.auth_plugin() {
            Some(AuthPlugin::CachingSha2Password) => AuthPlugin::CachingSha2Password,
            _ => AuthPlugin::MysqlNativePassword,
        };
        let scramble = scramble(&plugin, address, &greeting.nonce())?;
        this.send(&HandshakeResponse::new(
            Some(scramble),
            greeting.server_version_parsed().unwrap_or_default().max((5, 5, 3)),
            Some(address.user.as_bytes()),
            Some(address.database.as_bytes()),
            Some(plugin),
            capabilities,
            None,
            MAX_PACKET_BYTES as u32,
        ))
        .await?;
        let is_private = capabilities.contains(Capability::CLIENT_SSL) || address.socket.is_some();
        this.authenticate(address, greeting.nonce(), is_private).await?;
        Ok(this)
    }

    async fn encrypt(
        mut self,
        capabilities: Capability,
        tls: ClientConfig,
        host: &str,
    ) -> Result<Self, Failure> {
        // Such bytes would later pass for ones that came encrypted.
        if !self.incoming.is_empty() {
            return Err(unexpected());
        }
        let collation = CollationId::UTF8MB4_GENERAL_CI as u8;
        self.send(&SslRequest::new(capabilities, MAX_PACKET_BYTES as u32, collation)).await?;
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let socket = TlsConnector::from(Arc::new(tls)).connect(name, self.socket).await?;
        Ok(Self { socket: Box::new(socket), ..self })
    }

    async fn authenticate(
        &mut self,
        address: &Address,
        mut nonce: Vec<u8>,
        is_private: bool,
    ) -> Result<(), Failure> {
        let password = address.password.as_deref().unwrap_or_default().bytes().chain([0]);
        loop {
            let answer = match &*self.packet(PATIENCE).await? {
                [OK, ..] => return Ok(()),
                packet @ [END_OR_SWITCH, ..] => {
                    let switch: AuthSwitchRequest<'_> = ParseBuf(packet).parse(())?;
                    nonce = switch.plugin_data().into();
                    scramble(&switch.auth_plugin(), address, &nonce)?
                }
                [MORE_DATA, SCRAMBLE_ACCEPTED] => continue,
                [MORE_DATA, PASSWORD_NEEDED] if is_private => password.clone().collect(),
                [MORE_DATA, PASSWORD_NEEDED] => vec![ASK_FOR_KEY],
                [MORE_DATA, key @ ..] if key.starts_with(b"-----BEGIN") => {
                    let masked = password.clone().zip(nonce.iter().cycle()).map(|(a, b)| a ^ b);
                    mysql_common::crypto::encrypt(&Vec::from_iter(masked), key)
                }
                _ => return Err(unexpected()),
            };
            self.send_bytes(&answer).await?;
        }
    }

    /// Runs a statement that gives no rows.
    pub async fn run(&mut self, statement: &str) -> Result<(), Failure> {
        self.sequence = 0;
        self.send_bytes(&[&[Command::COM_QUERY as u8], statement.as_bytes()].concat()).await?;
        self.next().await.map(drop)
    }

    pub async fn command(&mut self, command: &(impl MySerialize + Sync)) -> Result<(), Failure> {
        self.sequence = 0;
        self.send(command).await
    }

    /// What follows the mark of success in the next answer.
    pub async fn next(&mut self) -> Result<Bytes, Failure> {
        self.next_within(PATIENCE).await
    }

    /// As `next`. The patience is with silence, not with a long packet. Cancelling it loses nothing.
    pub async fn next_within(&mut self, patience: Duration) -> Result<Bytes, Failure> {
        let mut packet = self.packet(patience).await?;
        match packet.try_get_u8() {
            Ok(OK) => Ok(packet),
            Ok(END_OR_SWITCH) => Err(broken("the server ended the binlog's stream")),
            _ => Err(unexpected()),
        }
    }

    async fn send(&mut self, packet: &(impl MySerialize + Sync)) -> Result<(), Failure> {
        let mut bytes = Vec::new();
        packet.serialize(&mut bytes);
        self.send_bytes(&bytes).await
    }

    async fn send_bytes(&mut self, packet: &[u8]) -> Result<(), Failure> {
        let empty_end = packet.len().is_multiple_of(FULL_FRAME_BYTES).then_some(&[][..]);
        let mut frames = Vec::new();
        for frame in packet.chunks(FULL_FRAME_BYTES).chain(empty_end) {
            frames.extend(&frame.len().to_le_bytes()[..3]);
            frames.push(self.sequence);
            frames.extend(frame);
            self.sequence = self.sequence.wrapping_add(1);
        }
        within(PATIENCE, self.socket.write_all(&frames)).await?;
        within(PATIENCE, self.socket.flush()).await
    }

    async fn packet(&mut self, patience: Duration) -> Result<Bytes, Failure> {
        loop {
            let Some(frame) = self.take_frame() else {
                if self.incoming.capacity() - self.incoming.len() < READ_BYTES / 4 {
                    self.incoming.reserve(READ_BYTES);
                }
                match within(patience, self.socket.read_buf(&mut self.incoming)).await? {
                    0 => return Err(broken("the server closed it")),
                    _ => continue,
                }
            };
            if self.begun.is_empty() && frame.len() < FULL_FRAME_BYTES {
                return unless_refusal(frame);
            }
            if self.begun.len() > MAX_PACKET_BYTES {
                return Err(broken("the server sent a packet beyond the protocol's limit"));
            }
            self.begun.extend_from_slice(&frame);
            if frame.len() < FULL_FRAME_BYTES {
                // The buffer has grown to hold a full frame, which is seldom needed.
                self.incoming = BytesMut::from(&*self.incoming);
                return unless_refusal(std::mem::take(&mut self.begun).into());
            }
        }
    }

    fn take_frame(&mut self) -> Option<Bytes> {
        let [length @ .., sequence] = *self.incoming.first_chunk::<FRAME_HEADER_BYTES>()?;
        let end = FRAME_HEADER_BYTES + little_endian(&length) as usize;
        let mut frame = (self.incoming.len() >= end).then(|| self.incoming.split_to(end))?;
        frame.advance(FRAME_HEADER_BYTES);
        self.sequence = sequence.wrapping_add(1);
        Some(frame.freeze())
    }
}

fn scramble(plugin: &AuthPlugin<'_>, address: &Address, nonce: &[u8]) -> Result<Vec<u8>, Failure> {
    if !matches!(plugin, AuthPlugin::CachingSha2Password | AuthPlugin::MysqlNativePassword) {
        let name = String::from_utf8_lossy(plugin.as_bytes());
        return Err(Failure::Broken(format!("rea cannot log in with the plugin {name}")));
    }
    let scramble = plugin.gen_data(address.password.as_deref(), nonce);
    Ok(scramble.map(|scramble| scramble.to_vec()).unwrap_or_default())
}

fn unless_refusal(packet: Bytes) -> Result<Bytes, Failure> {
    let [ERROR, low, high, rest @ ..] = &*packet else { return Ok(packet) };
    // Before the handshake there is no state.
    let (state, message) =
        rest.strip_prefix(b"#").and_then(|rest| rest.split_at_checked(5)).unwrap_or((b"", rest));
    let [state, message] = [state, message].map(|text| String::from_utf8_lossy(text).into());
    let code = u16::from_le_bytes([*low, *high]);
    Err(Failure::Refused(mysql_async::ServerError { code, message, state }))
}
