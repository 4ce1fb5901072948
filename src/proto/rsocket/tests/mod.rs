//! The stream engine as a pair on a simulated fabric and virtual time.

mod behaviour;
mod formats;
mod placement;
mod random;

use super::*;
use crate::proto::queue::fabric::{self, SharedHost};
use crate::proto::queue::*;

type End = fabric::End<Stream<SharedHost>>;
type Pair = fabric::Pair<Stream<SharedHost>>;

const CONFIG: Config = Config {
    mode: Mode::Immediate,
    endian: Endian::Little,
    send_depth: 128,
    credits: 384,
    send_buffer: 512 << 10,
    receive_buffer: 2 << 20,
    iomap_size: 0,
};

fn new_end(config: Config) -> End {
    End::new([config.send_depth, config.credits + SPARE_RECEIVES].map(usize::from), |host| {
        Stream::new(host, config)
    })
}

impl Pair {
    fn new() -> Self {
        Self::with(CONFIG, CONFIG, |hello| hello)
    }

    /// `edit` changes the hello that `a` receives.
    fn with(a: Config, b: Config, edit: impl Fn(Hello) -> Hello) -> Self {
        let (mut a, mut b) = (new_end(a), new_end(b));
        a.stream.handle_hello(Hello::parse(&edit(b.stream.hello()).to_bytes()).unwrap());
        b.stream.handle_hello(Hello::parse(&a.stream.hello().to_bytes()).unwrap());
        Self::join(a, b)
    }
}
