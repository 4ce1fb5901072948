//! The halves of a stream, for reading and writing at once.

use std::future::poll_fn;
use std::net::Shutdown;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};

use super::registration::{Way, ways_of};
use super::stream::Stream;

/// The reading half of a borrowed stream.
#[derive(Debug)]
pub struct ReadHalf<'a>(&'a Stream);

/// The writing half of a borrowed stream.
#[derive(Debug)]
pub struct WriteHalf<'a>(&'a Stream);

/// The reading half of a stream that the halves own.
#[derive(Debug)]
pub struct OwnedReadHalf(Arc<Stream>);

/// The writing half of a stream that the halves own. Dropping it ends that direction.
#[derive(Debug)]
pub struct OwnedWriteHalf(Arc<Stream>, EndsWhenDropped);

#[derive(Debug)]
struct EndsWhenDropped(bool);

stream_methods!(ReadHalf<'_>: half ready read);
stream_methods!(WriteHalf<'_>: half ready write);
stream_methods!(OwnedReadHalf: half ready read);
stream_methods!(OwnedWriteHalf: half ready write);

impl Stream {
    /// Splits the stream into halves that borrow it.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        (ReadHalf(self), WriteHalf(self))
    }

    /// Splits the stream into halves that can go to different tasks.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let stream = Arc::new(self);
        (OwnedReadHalf(stream.clone()), OwnedWriteHalf(stream, EndsWhenDropped(true)))
    }
}

impl OwnedReadHalf {
    /// Puts the halves together again, if they are of the same stream.
    pub fn reunite(self, other: OwnedWriteHalf) -> Result<Stream, ReuniteError> {
        if !Arc::ptr_eq(&self.0, &other.0) {
            return Err(ReuniteError(self, other));
        }
        other.forget();
        Ok(Arc::into_inner(self.0).expect("only the two halves hold the stream"))
    }
}

impl OwnedWriteHalf {
    /// Puts the halves together again, if they are of the same stream.
    pub fn reunite(self, other: OwnedReadHalf) -> Result<Stream, ReuniteError> {
        other.reunite(self)
    }

    /// Drops this half without ending its direction.
    pub fn forget(mut self) {
        self.1 = EndsWhenDropped(false);
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if self.1.0 {
            let _ = self.0.inner.shutdown(Shutdown::Write);
        }
    }
}

/// Two halves that are not of the same stream.
#[derive(Debug)]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

impl fmt::Display for ReuniteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the halves are not of the same stream")
    }
}

impl std::error::Error for ReuniteError {}
