//! The buffers of a shared-memory lane. Each is followed by a word that names the next one.

const LEN_SHIFT: u32 = 32;
const LEN_MASK: u64 = (1 << 20) - 1;
const SERIAL_SHIFT: u32 = 52;

/// Where a buffer lies in the group's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub start: u32,
    pub len: u32,
}

impl Block {
    /// The word that names the next block.
    #[inline]
    pub(super) fn link(self) -> usize {
        self.start as usize + self.len as usize
    }

    /// `serial` makes the word differ from the last one that named the same block.
    #[inline]
    pub(super) fn to_word(self, serial: u16) -> u64 {
        u64::from(self.start) | u64::from(self.len) << LEN_SHIFT | u64::from(serial) << SERIAL_SHIFT
    }

    /// The block that a peer has named, if it and its link lie within `memory_len` bytes.
    #[inline]
    pub(super) fn parse(word: u64, memory_len: usize) -> Option<Self> {
        let block = Self { start: word as u32, len: (word >> LEN_SHIFT & LEN_MASK) as u32 };
        (block.len > 0 && block.link() + size_of::<u64>() <= memory_len).then_some(block)
    }
}

/// How many bytes may be written and not consumed.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    /// This keeps a steady stream within the CPU's cache.
    pub usual: u32,
    /// A burst may come to this, until the lane is next empty.
    pub largest: u32,
}

impl Windows {
    /// A writer is woken when it has this much room.
    #[inline]
    pub(super) fn writable_room(self) -> usize {
        self.usual as usize / 4
    }
}
