//! The methods that a stream has in common with its halves.

/// Defines the methods of the named groups for a type, whose `fn stream(&self) -> &Stream` leads to the stream.
macro_rules! stream_methods {
    ($type:ty: $($group:ident)*) => { $(stream_methods!(@$group $type);)* };
    (@ready $type:ty) => {
        impl $type {
            /// Waits until the stream may be ready in one of these ways. It is safe to cancel.
            pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
                poll_fn(|context| self.stream().registration.poll_ready(context, ways_of(interest))).await
            }
        }
    };
    (@read $type:ty) => {
        impl $type {
            /// Waits until a read may succeed.
            pub async fn readable(&self) -> io::Result<()> {
                self.ready(Interest::READABLE).await.map(drop)
            }

            /// As [`Self::readable`], for a hand-written future.
            pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.stream().registration.poll_ready(context, &[Way::In]).map_ok(drop)
            }

            /// Reads what has arrived, or fails with `WouldBlock`.
            pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
                self.try_read_vectored(&mut [io::IoSliceMut::new(into)])
            }

            /// As [`Self::try_read`], into several buffers.
            pub fn try_read_vectored(&self, into: &mut [io::IoSliceMut<'_>]) -> io::Result<usize> {
                let stream = self.stream();
                stream.try_io(Interest::READABLE, || io::Read::read_vectored(&mut &stream.inner, into))
            }

            /// As [`Self::try_read`], into a buffer that it advances. It reads at most 16 KiB at a time.
            pub fn try_read_buf(&self, into: &mut impl bytes::BufMut) -> io::Result<usize> {
                let chunk = &mut [0; 16 << 10][..into.remaining_mut().min(16 << 10)];
                self.try_read(chunk).inspect(|len| into.put_slice(&chunk[..*len]))
            }

            /// Reads without consuming.
            pub async fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
                self.stream().registration.io(Way::In, || self.stream().inner.peek(into)).await
            }

            /// As [`Self::peek`], for a hand-written future.
            pub fn poll_peek(&self, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<usize>> {
                let peek = || self.stream().inner.peek(into.initialize_unfilled());
                let len = std::task::ready!(self.stream().registration.poll_io(context, Way::In, peek, |_| false))?;
                into.advance(len);
                Poll::Ready(Ok(len))
            }
        }

        impl AsyncRead for $type {
            fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                let (stream, room) = (self.stream(), into.remaining());
                let read = || io::Read::read(&mut &stream.inner, into.initialize_unfilled());
                let got = stream.registration.poll_io(context, Way::In, read, |len| (1..room).contains(len));
                got.map_ok(|len| into.advance(len))
            }
        }
    };
    (@write $type:ty) => {
        impl $type {
            /// Waits until a write may succeed.
            pub async fn writable(&self) -> io::Result<()> {
                self.ready(Interest::WRITABLE).await.map(drop)
            }

            /// As [`Self::writable`], for a hand-written future.
            pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
                self.stream().registration.poll_ready(context, &[Way::Out]).map_ok(drop)
            }

            /// Writes what fits, or fails with `WouldBlock`.
            pub fn try_write(&self, data: &[u8]) -> io::Result<usize> {
                self.try_write_vectored(&[io::IoSlice::new(data)])
            }

            /// As [`Self::try_write`], from several buffers.
            pub fn try_write_vectored(&self, data: &[io::IoSlice<'_>]) -> io::Result<usize> {
                let stream = self.stream();
                stream.try_io(Interest::WRITABLE, || io::Write::write_vectored(&mut &stream.inner, data))
            }
        }

        impl AsyncWrite for $type {
            fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(context, &[io::IoSlice::new(data)])
            }

            fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[io::IoSlice<'_>]) -> Poll<io::Result<usize>> {
                let stream = self.stream();
                stream.registration.poll_io(context, Way::Out, || io::Write::write_vectored(&mut &stream.inner, data), |_| false)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(match self.stream().inner.shutdown(std::net::Shutdown::Write) {
                    // As in tokio, a connection that is over needs no shutdown.
                    Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
                    result => result,
                })
            }
        }
    };
    (@half $type:ty) => {
        impl $type {
            /// Returns this end's address.
            pub fn local_addr(&self) -> io::Result<std::net::SocketAddr> {
                self.stream().local_addr()
            }

            /// Returns the other end's address.
            pub fn peer_addr(&self) -> io::Result<std::net::SocketAddr> {
                self.stream().peer_addr()
            }

            fn stream(&self) -> &Stream {
                &self.0
            }
        }

        impl AsRef<Stream> for $type {
            fn as_ref(&self) -> &Stream {
                self.stream()
            }
        }
    };
}
