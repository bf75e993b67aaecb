//! A socket that the runtime watches only while someone waits for it.
//!
//! The server sends a packet for each message, so at least three for a small transaction. On a
//! watched socket each of them wakes a thread, even while changes gather and nobody reads.

use std::io::{self, ErrorKind, Read, Write};
use std::pin::{Pin, pin};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A plain read needs its buffer zeroed first, which a small change should not pay much for.
const PLAIN_READ_BYTES: usize = 32 << 10;

/// A waker is the one thing that reaches the socket through TLS, to say that nobody will wait.
/// `Waker::noop` would not do: it is a constant, whose copies need not compare as equal.
static NOBODY: LazyLock<Waker> = LazyLock::new(|| Arc::new(Nobody).into());

struct Nobody;

#[expect(clippy::manual_noop_waker, reason = "it is told from others by its address")]
impl Wake for Nobody {
    fn wake(self: Arc<Self>) {}
}

/// Polls `read` once. A `Socket` that it reads is no longer watched, until someone waits for it.
pub(super) fn without_waiting<T>(read: impl Future<Output = T>) -> Option<T> {
    match pin!(read).poll(&mut Context::from_waker(&NOBODY)) {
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
    Plain {
        stream: S::Plain,
        /// Whether the last read took all that there was. The next then finds nothing: a reader that
        /// kept up with each packet would keep the server from joining them into large ones.
        is_drained: bool,
    },
    /// The runtime failed to take it, or to let it go.
    Closed,
}

impl<S: Watchable> Socket<S> {
    fn set_watched(&mut self, is_watched: bool) -> io::Result<()> {
        *self = match std::mem::replace(self, Self::Closed) {
            Self::Plain { stream, .. } if is_watched => Self::Watched(S::watch(stream)?),
            Self::Watched(stream) if !is_watched => {
                Self::Plain { stream: stream.unwatch()?, is_drained: false }
            }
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
        self.set_watched(context.waker().data() != NOBODY.data())?;
        let Self::Plain { stream, is_drained } = &mut *self else {
            return self.watched()?.poll_read(context, buffer);
        };
        if std::mem::take(is_drained) {
            return Poll::Pending;
        }
        let room = buffer.initialize_unfilled_to(buffer.remaining().min(PLAIN_READ_BYTES));
        let count = ready!(unless_blocked(stream.read(room)))?;
        *is_drained = (1..room.len()).contains(&count);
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
        if let Self::Plain { stream, .. } = &mut *self
            && let written @ Poll::Ready(_) = unless_blocked(stream.write(bytes))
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
        assert!(matches!(socket, Socket::Plain { .. }));
        assert_eq!(socket.read_u8().await.unwrap(), 1);
        assert!(matches!(socket, Socket::Watched(_)));
        assert_eq!(without_waiting(socket.read_u16()).unwrap().unwrap(), 0x0203);
        assert!(matches!(socket, Socket::Plain { .. }));

        let (read, _) = tokio::join!(socket.read_u8(), far.write_u8(4));
        assert_eq!(read.unwrap(), 4);
        far.shutdown().await.unwrap();
        assert_eq!(without_waiting(socket.read(&mut [0])).unwrap().unwrap(), 0);
    }

    #[tokio::test]
    async fn what_follows_a_short_read_is_left_for_the_next_look() {
        let (mut socket, mut far) = pair();
        let mut look = || without_waiting(socket.read(&mut [0; 8])).map(Result::unwrap);
        far.write_all(&[0; 10]).await.unwrap();
        assert_eq!([look(), look()], [Some(8), Some(2)]);
        far.write_u8(0).await.unwrap();
        assert_eq!([look(), look()], [None, Some(1)]);
    }

    #[tokio::test]
    async fn a_write_waits_for_room() {
        let ((mut socket, mut far), sent) = (pair(), vec![7; 4 << 20]);
        let mut received = vec![0; sent.len()];
        tokio::try_join!(socket.write_all(&sent), far.read_exact(&mut received)).unwrap();
        assert!(received == sent);
    }
}
