//! Stands between rea and a server on loopback, and cuts their connections.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::Server;

pub struct Proxy {
    port: u16,
    server_port: u16,
    /// `None` while it lets nothing through.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Proxy {
    pub fn to(server: &Server) -> Self {
        let (listener, server_port) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.port());
        let open = Arc::new(Mutex::new(Some(Vec::new())));
        let (port, shared) = (listener.local_addr().unwrap().port(), Arc::downgrade(&open));
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(open) = shared.upgrade() else { return };
                if let Some(open) = &mut *open.lock().unwrap()
                    && let Ok(far) = TcpStream::connect(("127.0.0.1", server_port))
                {
                    forward(&near, &far);
                    forward(&far, &near);
                    open.extend([near, far]);
                }
            }
        });
        Self { port, server_port, open }
    }

    /// A URL of the server, by way of the proxy.
    pub fn url(&self, direct: &str) -> String {
        direct.replace(&format!(":{}", self.server_port), &format!(":{}", self.port))
    }

    /// Ends every connection, and lets new ones through.
    pub fn cut(&self) {
        self.replace(Some(Vec::new()));
    }

    /// Ends every connection, and each new one until the next `cut`.
    pub fn block(&self) {
        self.replace(None);
    }

    fn replace(&self, next: Option<Vec<TcpStream>>) {
        let open = std::mem::replace(&mut *self.open.lock().unwrap(), next);
        open.into_iter().flatten().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }
}

fn forward(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    });
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.block();
    }
}
