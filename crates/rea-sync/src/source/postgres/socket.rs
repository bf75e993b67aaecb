//! A socket that the runtime watches only while someone waits for it.
//!
//! The server sends a packet for each message, so at least three for a small transaction. On a
//! watched socket each of them wakes a thread, even while changes gather and nobody reads.

use std::io::{self, ErrorKind, Read, Write};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A plain read needs its buffer zeroed first, which a small change should not pay much for.
const PLAIN_READ_BYTES: usize = 32 << 10;

/// A waker is the one thing that reaches the socket through TLS, to say that nobody will wait.
static NOBODY: &Waker = Waker::noop();

/// Polls `read` once. A `Socket` that it reads is no longer watched, until someone waits for it.
pub(super) fn without_waiting<T>(read: impl Future<Output = T>) -> Option<T> {
    match pin!(read).poll(&mut Context::from_waker(NOBODY)) {
        Poll::Ready(outcome) => Some(outcome),
        Poll::Pending => None,
    }
}

/// One of tokio's streams.
pub(super) trait Watchable: AsyncRead + AsyncWrite + Unpin + Sized {
    /// Its calls never block.
    type Plain: Read + Write + Unpin;

    fn watch(plain: Self::Plain) -> io::Result<Self>;

    fn unwatch(self) -> io::Result<Self::Plain>;
}

impl Watchable for tokio::net::TcpStream {
    type Plain = std::net::TcpStream;

    fn watch(plain: Self::Plain) -> io::Result<Self> {
        Self::from_std(plain)
    }

    fn unwatch(self) -> io::Result<Self::Plain> {
        self.into_std()
    }
}

#[cfg(unix)]
impl Watchable for tokio::net::UnixStream {
    type Plain = std::os::unix::net::UnixStream;

    fn watch(plain: Self::Plain) -> io::Result<Self> {
        Self::from_std(plain)
    }

    fn unwatch(self) -> io::Result<Self::Plain> {
        self.into_std()
    }
}

pub(super) enum Socket<S: Watchable> {
    Watched(S),
    Plain(S::Plain),
    /// The runtime failed to take it, or to let it go.
    Closed,
}

impl<S: Watchable> Socket<S> {
    fn set_watched(&mut self, is_watched: bool) -> io::Result<()> {
        *self = match std::mem::replace(self, Self::Closed) {
            Self::Plain(plain) if is_watched => Self::Watched(S::watch(plain)?),
            Self::Watched(stream) if !is_watched => Self::Plain(stream.unwatch()?),
            unchanged => unchanged,
        };
        Ok(())
    }

    fn watched(&mut self) -> io::Result<Pin<&mut S>> {
        self.set_watched(true)?;
        match self {
            Self::Watched(stream) => Ok(Pin::new(stream)),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }
}

fn unless_blocked(outcome: io::Result<usize>) -> Poll<io::Result<usize>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        outcome => Poll::Ready(outcome),
    }
}

impl<S: Watchable> AsyncRead for Socket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.set_watched(!context.waker().will_wake(NOBODY))?;
        let Self::Plain(plain) = &mut *self else {
            return self.watched()?.poll_read(context, buffer);
        };
        let room = buffer.initialize_unfilled_to(buffer.remaining().min(PLAIN_READ_BYTES));
        let count = ready!(unless_blocked(plain.read(room)))?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl<S: Watchable> AsyncWrite for Socket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Self::Plain(plain) = &mut *self
            && let written @ Poll::Ready(_) = unless_blocked(plain.write(bytes))
        {
            return written;
        }
        self.watched()?.poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.watched()?.poll_shutdown(context)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;

    /// One that is not watched, and its other end.
    fn pair() -> (Socket<UnixStream>, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        let mut socket = Socket::Watched(near);
        assert!(without_waiting(socket.read_u8()).is_none());
        (socket, far)
    }

    #[tokio::test]
    async fn only_a_read_that_waits_has_it_watched_and_no_byte_is_lost() {
        let (mut socket, mut far) = pair();
        far.write_all(&[1, 2, 3]).await.unwrap();
        socket.write_u8(0).await.unwrap();
        assert!(matches!(socket, Socket::Plain(_)));
        assert_eq!(socket.read_u8().await.unwrap(), 1);
        assert!(matches!(socket, Socket::Watched(_)));
        assert_eq!(without_waiting(socket.read_u16()).unwrap().unwrap(), 0x0203);
        assert!(matches!(socket, Socket::Plain(_)));

        let (read, _) = tokio::join!(socket.read_u8(), far.write_u8(4));
        assert_eq!(read.unwrap(), 4);
        far.shutdown().await.unwrap();
        assert_eq!(without_waiting(socket.read(&mut [0])).unwrap().unwrap(), 0);
    }

    #[tokio::test]
    async fn a_write_waits_for_room() {
        let ((mut socket, mut far), sent) = (pair(), vec![7; 4 << 20]);
        let mut received = vec![0; sent.len()];
        tokio::try_join!(socket.write_all(&sent), far.read_exact(&mut received)).unwrap();
        assert!(received == sent);
    }
}
