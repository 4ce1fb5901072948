//! The registered ring from which a stream sends. It starts small and grows.

use super::{Access, Block, Memory, Region};

const FIRST_SIZE: usize = 8 << 10;

pub struct Ring<B> {
    block: B,
    /// The block's size, which is a power of two.
    size: usize,
    /// The offset of the first byte that went into `block`. Offsets count every byte ever put in.
    start: u64,
    /// Outgrown blocks, each with the offset at which the device is done with it.
    outgrown: Vec<(u64, B)>,
    max_size: usize,
    /// The offset after the last byte put in.
    pub written: u64,
    /// The offset up to which the device has finished reading.
    completed: u64,
    /// The offset of the oldest byte in `block` that the device may still read: the later of `completed` and `start`.
    in_use_from: u64,
}

impl<B: Block> Ring<B> {
    pub fn new(memory: &mut impl Memory<Block = B>, max_size: usize) -> Option<Self> {
        let block = memory.allocate(FIRST_SIZE, Access::Local)?;
        let (size, outgrown) = (block.size(), Vec::new());
        Some(Self { block, size, start: 0, outgrown, max_size, written: 0, completed: 0, in_use_from: 0 })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn free(&self) -> usize {
        self.size - (self.written - self.in_use_from) as usize
    }

    /// Where in the block the next byte goes. At 0, it is not adjacent to the byte before.
    pub fn position(&self) -> usize {
        (self.written - self.start) as usize & (self.size - 1)
    }

    /// Whether `len` bytes fit in one piece now.
    #[inline]
    pub fn fits(&self, len: usize) -> bool {
        len <= self.free() && self.position() + len <= self.size
    }

    /// How many of `wanted` bytes fit in one piece, once the ring has grown if it must.
    #[inline]
    pub fn make_room(&mut self, memory: &mut impl Memory<Block = B>, wanted: usize) -> usize {
        if wanted > self.free() {
            self.grow(memory, wanted);
        }
        wanted.min(self.free()).min(self.size - self.position())
    }

    fn grow(&mut self, memory: &mut impl Memory<Block = B>, wanted: usize) {
        let size = (wanted * 4).next_power_of_two().max(self.size * 2).min(self.max_size);
        if size > self.size
            && let Some(block) = memory.allocate_extra(size, Access::Local)
        {
            let old = std::mem::replace(&mut self.block, block);
            if self.completed < self.written {
                self.outgrown.push((self.written, old));
            }
            self.size = self.block.size();
            self.start = self.written;
            self.in_use_from = self.written;
        }
    }

    /// Copies `data` in, and returns where it is. It must be no longer than [`Self::make_room`] allowed.
    #[inline(always)]
    pub fn put(&mut self, data: &[u8]) -> Region {
        let at = self.position();
        self.block.write(at, data);
        self.written += data.len() as u64;
        self.block.local().slice(at, data.len())
    }

    /// Changes the start of what was put at `region`, and has not been posted.
    pub fn amend(&mut self, region: Region, data: &[u8]) {
        let mut blocks = self.outgrown.iter_mut().map(|(_, block)| block).chain([&mut self.block]);
        if let Some((at, block)) =
            blocks.find_map(|block| Some((block.local().offset_of(region.addr)?, block)))
        {
            block.write(at, data);
        }
    }

    /// The device is done with every byte before `offset`.
    pub fn handle_completed(&mut self, offset: u64) {
        self.completed = offset;
        self.in_use_from = offset.max(self.start);
        self.outgrown.retain(|(end, _)| *end > offset);
    }
}
