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
    /// The offset from which `block` holds bytes that may be recalled, once [`Self::keep`] has been called.
    kept_from: Option<u64>,
    /// This ends with the kept bytes that come before `kept_from`. They are copied here only when their place is needed.
    spilled: Vec<u8>,
}

impl<B: Block> Ring<B> {
    pub fn new(memory: &mut impl Memory<Block = B>, max_size: usize) -> Option<Self> {
        let block = memory.allocate(FIRST_SIZE, Access::Local)?;
        let (size, (outgrown, kept_from, spilled)) = (block.size(), Default::default());
        Some(Self {
            block,
            size,
            start: 0,
            outgrown,
            max_size,
            written: 0,
            completed: 0,
            in_use_from: 0,
            kept_from,
            spilled,
        })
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
            self.spill();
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
        if self.kept_from.is_some_and(|from| (self.written - from) as usize + data.len() > self.size) {
            self.spill();
        }
        let at = self.position();
        self.block.write(at, data);
        self.written += data.len() as u64;
        self.block.local().slice(at, data.len())
    }

    /// Whether [`Self::keep`] has been called.
    pub fn is_keeping(&self) -> bool {
        self.kept_from.is_some()
    }

    /// From now on the last `len` bytes can be recalled, and all later ones. `len` cannot reach back further than
    /// the last call did, and is 0 at first.
    pub fn keep(&mut self, len: usize) {
        let from = self.kept_from.unwrap_or(self.written).max(self.written - len as u64);
        let needed = len - (self.written - from) as usize;
        if self.spilled.len() >= 2 * needed {
            self.spilled.drain(..self.spilled.len() - needed);
        }
        self.kept_from = Some(from);
    }

    /// The last `len` of the bytes that are kept.
    pub fn recall(&mut self, len: usize) -> Vec<u8> {
        self.spill();
        self.spilled[self.spilled.len() - len..].to_vec()
    }

    #[cold]
    fn spill(&mut self) {
        let Some(from) = self.kept_from else { return };
        let (at, len) = ((from - self.start) as usize & (self.size - 1), (self.written - from) as usize);
        let (before, up_to_end) = (self.spilled.len(), len.min(self.size - at));
        self.spilled.resize(before + len, 0);
        let (first, wrapped) = self.spilled[before..].split_at_mut(up_to_end);
        self.block.read(at, first);
        self.block.read(0, wrapped);
        self.kept_from = Some(self.written);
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

#[cfg(test)]
mod tests {
    use super::super::fabric::SharedHost;
    use super::*;

    #[test]
    fn kept_bytes_outlast_laps_and_growth() {
        for seed in 0..200 {
            let (rng, host) = (&mut fastrand::Rng::with_seed(seed), &mut SharedHost::default());
            let mut ring = Ring::new(host, 1 << rng.u32(13..18)).unwrap();
            let mut kept = Vec::new();
            ring.keep(0);
            for _ in 0..200 {
                match rng.u8(..12) {
                    0 => {
                        kept.drain(..rng.usize(..=kept.len()));
                        ring.keep(kept.len());
                        assert!(ring.spilled.len() <= 2 * kept.len());
                    }
                    1 if seed % 2 == 0 => {
                        let len = rng.usize(..=kept.len());
                        assert_eq!(ring.recall(len), kept[kept.len() - len..], "seed {seed}");
                    }
                    2..5 => ring.handle_completed(ring.written),
                    _ => {
                        let mut data = vec![0; ring.make_room(host, rng.usize(..5000))];
                        rng.fill(&mut data);
                        ring.put(&data);
                        kept.extend(data);
                    }
                }
            }
            assert_eq!(ring.recall(kept.len()), kept, "seed {seed}");
        }
    }

    #[test]
    fn what_fits_the_ring_is_kept_with_no_copy() {
        let host = &mut SharedHost::default();
        let mut ring = Ring::new(host, FIRST_SIZE).unwrap();
        ring.keep(0);
        for _ in 0..100 {
            (0..2).for_each(|_| _ = ring.put(&[1; FIRST_SIZE / 4]));
            ring.handle_completed(ring.written);
            ring.keep(FIRST_SIZE / 2);
        }
        assert_eq!(ring.spilled.capacity(), 0);
    }
}
