//! Stands between rea and a server on loopback, and lets a test alter the binlog's events.

use std::io::{BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};

use crate::support::Server;

pub const HEADER_BYTES: usize = 19;
pub const TYPE: usize = 4;
pub const END_OFFSET: std::ops::Range<usize> = 13..17;

pub enum Verdict {
    /// With a checksum that fits what the event has become.
    Pass,
    /// With the checksum that it had.
    PassDamaged,
    Cut,
    /// Nothing more comes, and the connection stays open.
    Stall,
}

type Judge = Mutex<Box<dyn FnMut(&mut [u8]) -> Verdict + Send>>;

pub struct Tamperer {
    ports: (u16, u16),
    judge: Arc<Judge>,
}

impl Tamperer {
    pub fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ports = (server.port(), listener.local_addr().unwrap().port());
        let judge: Arc<Judge> = Arc::new(Mutex::new(Box::new(|_| Verdict::Pass)));
        let shared = Arc::downgrade(&judge);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (far, judge) =
                    (TcpStream::connect(("127.0.0.1", ports.0)).unwrap(), shared.clone());
                [&near, &far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                let [mut from, mut to] = [&near, &far].map(|stream| stream.try_clone().unwrap());
                std::thread::spawn(move || {
                    (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                });
                std::thread::spawn(move || {
                    (relay(&far, &near, &judge), near.shutdown(Shutdown::Both))
                });
            }
        });
        Self { ports, judge }
    }

    pub fn url(&self, direct: &str) -> String {
        direct.replace(&format!(":{}", self.ports.0), &format!(":{}", self.ports.1))
            + "?sslmode=disable"
    }

    /// It sees each event from now on, without its checksum.
    pub fn judge(&self, judge: impl FnMut(&mut [u8]) -> Verdict + Send + 'static) {
        *self.judge.lock().unwrap() = Box::new(judge);
    }
}

fn relay(server: &TcpStream, mut client: &TcpStream, judge: &Weak<Judge>) -> Option<()> {
    let mut server = BufReader::new(server);
    loop {
        let mut packet = vec![0; 4];
        server.read_exact(&mut packet).ok()?;
        packet.resize(4 + u32::from_le_bytes([packet[0], packet[1], packet[2], 0]) as usize, 0);
        server.read_exact(&mut packet[4..]).ok()?;
        // An event follows a zero, and ends in its checksum; no other packet happens to.
        if let [0, event @ ..] = &mut packet[4..]
            && let Some((event, checksum)) = event.split_last_chunk_mut::<4>()
            && event.len() >= HEADER_BYTES
            && crc32(event) == *checksum
        {
            let verdict = judge.upgrade()?.lock().unwrap()(event);
            match verdict {
                Verdict::Pass => *checksum = crc32(event),
                Verdict::PassDamaged => {}
                Verdict::Cut => return None,
                Verdict::Stall => {
                    return std::io::copy(&mut server, &mut std::io::sink()).ok().map(drop);
                }
            }
        }
        client.write_all(&packet).ok()?;
    }
}

fn crc32(bytes: &[u8]) -> [u8; 4] {
    crc32fast::hash(bytes).to_le_bytes()
}
