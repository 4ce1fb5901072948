//! One process's half of a group's chunks. These records are private, so nothing that the peer writes can upset them.
//!
//! A chunk is one large block, sixteen small ones, or the headers of lanes. A free chunk is *warm* while it still has
//! its pages, and is then used first.

use std::collections::{BTreeMap, BTreeSet};

use crate::proto::lane::chain::{Block, Side};

/// This is a whole number of pages on any machine.
pub const CHUNK: usize = 64 << 10;
/// The memory before the first chunk.
const ARENA_START: usize = 2 * CHUNK;
const SMALL: usize = CHUNK / u16::BITS as usize;
/// The end of a block is a cache line for its link.
const LINK_LEN: usize = 64;
/// The bytes that each size of block holds.
pub const SMALL_BLOCK: usize = SMALL - LINK_LEN;
pub const LARGE_BLOCK: usize = CHUNK - LINK_LEN;
/// A chunk gives up its pages when it has been free at this many calls of [`Arena::cool`].
const WARM_TICKS: u8 = 3;

pub struct Arena {
    /// The offset of this side's first chunk that has never been used. The two sides' chunks alternate.
    unused_from: usize,
    /// Both processes have mapped this much.
    limit: usize,
    /// Free chunks by offset, the latest last, each with the ticks that it has been free for.
    warm: Vec<(usize, u8)>,
    cold: BTreeSet<usize>,
    /// The chunks that have some of their small blocks free, each with a bit for those.
    split: BTreeMap<usize, u16>,
}

impl Arena {
    pub fn new(side: Side, limit: usize) -> Self {
        let unused_from = ARENA_START + side as usize * CHUNK;
        Self { unused_from, limit, warm: Vec::new(), cold: BTreeSet::new(), split: BTreeMap::new() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn extend(&mut self, limit: usize) {
        self.limit = self.limit.max(limit);
    }

    pub fn has_warm_chunk(&self) -> bool {
        !self.warm.is_empty()
    }

    pub fn free_chunks(&self) -> usize {
        self.warm.len()
            + self.cold.len()
            + (self.limit + CHUNK).saturating_sub(self.unused_from) / (2 * CHUNK)
    }

    /// Whether more than half of this side's chunks are in use, so that it is time to map more.
    pub fn is_running_low(&self) -> bool {
        self.free_chunks() * 4 * CHUNK < self.limit - ARENA_START
    }

    /// Returns the offset of a chunk.
    pub fn take_chunk(&mut self) -> Option<usize> {
        self.warm.pop().map(|(chunk, _)| chunk).or_else(|| self.cold.pop_first()).or_else(|| {
            let chunk = Some(self.unused_from).filter(|chunk| chunk + CHUNK <= self.limit)?;
            self.unused_from += 2 * CHUNK;
            Some(chunk)
        })
    }

    pub fn take_large(&mut self) -> Option<Block> {
        self.take_chunk().map(|chunk| Block { start: chunk as u32, len: LARGE_BLOCK as u32 })
    }

    /// The lowest free block is taken, so that the higher chunks come to be free as a whole.
    pub fn take_small(&mut self) -> Option<Block> {
        if self.split.is_empty() {
            let chunk = self.take_chunk()?;
            self.split.insert(chunk, u16::MAX);
        }
        let mut entry = self.split.first_entry()?;
        let start = entry.key() + entry.get().trailing_zeros() as usize * SMALL;
        *entry.get_mut() &= entry.get() - 1;
        if *entry.get() == 0 {
            entry.remove();
        }
        Some(Block { start: start as u32, len: SMALL_BLOCK as u32 })
    }

    pub fn free(&mut self, block: Block) {
        let start = block.start as usize;
        let chunk = start - start % CHUNK;
        if !is_large(block) {
            let free = self.split.entry(chunk).or_default();
            *free |= 1 << (start % CHUNK / SMALL);
            if *free != u16::MAX {
                return;
            }
            self.split.remove(&chunk);
        }
        self.warm.push((chunk, 0));
    }

    /// Call this at even intervals. It passes `discard` each chunk whose pages should now go back to the kernel.
    pub fn cool(&mut self, mut discard: impl FnMut(usize)) {
        self.warm.retain_mut(|(chunk, ticks)| {
            *ticks += 1;
            if *ticks == WARM_TICKS {
                discard(*chunk);
                self.cold.insert(*chunk);
            }
            *ticks < WARM_TICKS
        });
    }
}

pub fn is_large(block: Block) -> bool {
    block.len as usize == LARGE_BLOCK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_pages_return() {
        const LIMIT: usize = 14 * CHUNK;
        let mut refusals = 0;
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut arenas = [Side::Host, Side::Guest].map(|side| Arena::new(side, LIMIT));
            let (mut held, mut touched) = (Vec::<(usize, Block)>::new(), BTreeSet::new());
            for _ in 0..600 {
                let side = rng.usize(..2);
                let block = match rng.u8(..20) {
                    0 => arenas[side].take_large(),
                    1..=11 => arenas[side].take_small(),
                    12 => {
                        arenas[side].cool(|chunk| {
                            assert!(
                                held.iter().all(|(_, block)| block.start as usize / CHUNK != chunk / CHUNK)
                            );
                            assert!(touched.remove(&chunk));
                        });
                        continue;
                    }
                    _ if held.is_empty() => continue,
                    _ => {
                        let (side, block) = held.swap_remove(rng.usize(..held.len()));
                        arenas[side].free(block);
                        continue;
                    }
                };
                let Some(new) = block else {
                    assert_eq!(arenas[side].free_chunks(), 0);
                    refusals += 1;
                    continue;
                };
                let end = |block: &Block| block.start + block.len + LINK_LEN as u32;
                assert!(new.start as usize >= ARENA_START && end(&new) as usize <= LIMIT);
                assert!(held.iter().all(|(_, old)| end(old) <= new.start || end(&new) <= old.start));
                touched.insert(new.start as usize / CHUNK * CHUNK);
                held.push((side, new));
            }
            for (side, block) in held {
                arenas[side].free(block);
            }
            for arena in &mut arenas {
                (0..WARM_TICKS).for_each(|_| arena.cool(|chunk| assert!(touched.remove(&chunk))));
                assert_eq!((arena.free_chunks(), arena.is_running_low()), (6, false));
            }
            assert!(touched.is_empty());
        }
        assert!(refusals > 1000, "{refusals}");
    }
}
